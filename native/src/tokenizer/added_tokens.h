// Tokens that are found whole in a text, before the model sees what lies between them.
#pragma once

#include "tokenizer/token_texts.h"

namespace ane_llama {

// Put before a special token's name, it keeps the name text. No valid UTF-8 holds this byte.
constexpr char kEscape = '\xFF';

struct AddedToken {
  // `key` names the spelling to look for.
  AddedToken(const Json& stored, std::string_view key);

  std::string content;
  int32_t id;  // with kNoId the name stays text, and hides any token inside it
  bool special;
  bool single_word;  // not found inside a word
  bool lstrip;       // takes the white space before it
  bool rstrip;       // and after it
};

class TokenFinder {
 public:
  struct Part {
    std::string_view text;
    int32_t id;  // kNoId for a run of text
  };

  explicit TokenFinder(const Arrays& arrays)
      : word_class_(arrays.get_or_empty<int32_t>("word_class")) {}

  void add(AddedToken token);
  // Of those that begin the text, which is not empty. Null if none does.
  const AddedToken* longest(std::string_view text) const;
  // The tokens, and the runs of text around them, empty ones too.
  std::vector<Part> split(std::string_view text) const;

 private:
  Array<int32_t> word_class_;
  std::array<std::vector<AddedToken>, 256> by_first_byte_;
};

}  // namespace ane_llama
