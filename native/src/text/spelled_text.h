// Generated text in which special tokens, which print nothing, stand by their names.
#pragma once

#include "text/unicode.h"
#include "tokenizer/tokenizer.h"

namespace ane_llama {

// Memory is reserved by these, so that a step allocates none.
constexpr size_t kBytesPerToken = 8;
constexpr size_t kFragmentBytes = 4096;

struct SpelledText {
  explicit SpelledText(size_t capacity = kFragmentBytes);

  size_t size() const { return text.size(); }
  bool empty() const { return text.empty(); }
  bool is_printed(size_t place) const { return printed[place] != 0; }
  // Moves the first bytes to the end of `other`.
  void move_start(size_t count, SpelledText& other);
  void drop_start(size_t count);
  void append_shown(size_t start, size_t end, std::string& shown) const;
  // Where a byte of the shown text is in `text`.
  size_t place_of(size_t shown_place) const;

  std::string text;
  std::string printed;  // for each byte, 0 in the name of a special token
};

// The text that follows a prompt, one token at a time, as valid UTF-8.
class Speller {
 public:
  Speller(const Tokenizer& tokenizer, const Ids& prompt);
  // Both append.
  void push(int32_t token, SpelledText& spelled);
  void flush(SpelledText& spelled);

 private:
  const Tokenizer& tokenizer_;
  Utf8Stream utf8_;
  bool drops_space_;
};

}  // namespace ane_llama
