// Tool calls, and the texts that a model writes around them. ane_llama/tokenizers/reply_form.py is
// the reference.
#pragma once

#include "tokenizer/tokenizer.h"

namespace ane_llama {

// U+FDD0, which stands for a call's id.
constexpr std::string_view kIdMark = "\xEF\xB7\x90";
constexpr size_t kIdLength = 9;  // Mistral's templates insist on it

struct Call {
  std::string id, name;
  Json arguments;
};

// run  = opening call (between_calls call)* closing
// call = NAME no_arguments | NAME before_key pair (between_arguments pair)* after_arguments
// pair = KEY after_key VALUE after_value
struct CallForm {
  enum class Values : uint8_t { kJson, kPython, kText };

  // One JSON object with a name and arguments, and nothing around it.
  CallForm() = default;
  explicit CallForm(const Json& stored);

  // A stop token ends a reply unseen, so no call can close with one.
  void end_before(std::string_view stop_name);
  std::string spelled_key(std::string_view key) const;
  // With the special tokens in the caller's texts escaped.
  std::string written(const std::vector<Call>& calls, const JsonStyle& spelling,
                      const Tokenizer& tokenizer) const;

  std::string opening = R"({"name": ")";
  std::string before_key = R"(", "arguments": {")";
  std::string after_key = R"(": )";
  std::string after_value;
  std::string between_arguments = R"(, ")";
  std::string after_arguments = "}}";
  std::string no_arguments = R"(", "arguments": {}})";
  std::optional<std::string> between_calls;  // none where a turn has one call
  std::string closing;
  std::string trigger;  // the start of `opening` that shows that a call is meant
  Values values = Values::kJson;
};

// As OpenAI's messages hold them.
std::string calls_as_json(const std::vector<Call>& calls);
// From the call, and a number that keeps one conversation's calls apart.
std::string new_call_id(const Call& call, size_t number);

}  // namespace ane_llama
