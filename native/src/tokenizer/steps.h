// The digest's steps, which normalize a text and divide it into words.
#pragma once

#include <functional>

#include "tokenizer/token_texts.h"

namespace ane_llama {

struct Word {
  std::string text;
  bool first;          // it starts the whole text
  int32_t id = kNoId;  // of an added token, which has no text
};

class Steps {
 public:
  // Appends what becomes of the word.
  using Step = std::function<void(Word, std::vector<Word>&)>;

  explicit Steps(const Tables& digest);
  std::vector<Word> words_of(Word whole) const;

 private:
  std::vector<std::pair<Step, bool>> steps_;  // each with whether it is only for the first word
};

}  // namespace ane_llama
