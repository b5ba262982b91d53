#include "text/call_form.h"

#include <cstdio>

#include "file/crc32.h"
#include "file/signature.h"
#include "text/unicode.h"

namespace ane_llama {

CallForm::CallForm(const Json& stored)
    : opening(stored["opening"].text()),
      before_key(stored["before_key"].text()),
      after_key(stored["after_key"].text()),
      after_value(stored["after_value"].text()),
      between_arguments(stored["between_arguments"].text()),
      after_arguments(stored["after_arguments"].text()),
      no_arguments(stored["no_arguments"].text()),
      closing(stored["closing"].text()),
      trigger(stored["trigger"].text()) {
  if (stored["between_calls"].is_text()) between_calls = stored["between_calls"].text();
  require(starts_with(opening, trigger), "its form of a call cannot be read");
  if (stored["values"].is("python")) {
    values = Values::kPython;
  } else if (stored["values"].is("text")) {
    values = Values::kText;
  } else if (!stored["values"].is("json")) {
    throw unknown_to_this_release("calls have values of the kind " + stored["values"].written());
  }
}

void CallForm::end_before(std::string_view stop_name) {
  if (stop_name.empty()) return;
  for (std::string* text : {&after_arguments, &no_arguments, &closing}) {
    text->resize(std::min(text->size(), text->find(stop_name)));
  }
}

std::string CallForm::spelled_key(std::string_view key) const {
  if (values != Values::kJson) return std::string(key);
  const std::string quoted = json_quoted(key);
  return quoted.substr(1, quoted.size() - 2);
}

std::string CallForm::written(const std::vector<Call>& calls, const JsonStyle& spelling,
                              const Tokenizer& tokenizer) const {
  if (calls.size() > 1 && !between_calls) {
    throw bad_argument("this chat template takes one call in a message. Give each its own.");
  }
  std::string text;
  for (const Call& call : calls) {
    const auto with_id = [&](const std::string& fixed) {
      return replaced(fixed, kIdMark, tokenizer.escape(call.id));
    };
    text += with_id(&call == calls.data() ? opening : between_calls.value_or(""));
    text += tokenizer.escape(call.name);
    bool has_pairs = false;
    for (const auto& [key, value] : call.arguments.members()) {
      JsonStyle style = spelling;
      const bool is_nested = value.is_list() || value.is_object();
      style.python_constants =
          spelling.python_constants && (values == Values::kPython || !is_nested);
      const bool is_bare = values == Values::kText && value.is_text();
      text += has_pairs ? between_arguments : with_id(before_key);
      text += tokenizer.escape(spelled_key(key)) + after_key;
      text += tokenizer.escape(is_bare ? value.text() : value.written(style)) + after_value;
      has_pairs = true;
    }
    text += with_id(has_pairs ? after_arguments : no_arguments);
    if (&call == &calls.back()) text += with_id(closing);
  }
  return text;
}

std::string calls_as_json(const std::vector<Call>& calls) {
  std::string items;
  for (const Call& call : calls) {
    append_item(R"({"id": )" + json_quoted(call.id) +
                    R"(, "type": "function", "function": {"name": )" + json_quoted(call.name) +
                    R"(, "arguments": )" + call.arguments.written() + "}}",
                items);
  }
  return "[" + items + "]";
}

std::string new_call_id(const Call& call, size_t number) {
  const uint32_t checksum = crc32_of(std::to_string(number) + call.name + call.arguments.written());
  std::array<char, kIdLength + 1> id{};
  static_cast<void>(std::snprintf(id.data(), id.size(), "c%08x", checksum));
  return id.data();
}

}  // namespace ane_llama
