// The text of a generation as it may be shown: valid UTF-8, and cut at a stop text.
#pragma once

#include "text/tokenizer.h"
#include "text/unicode.h"

namespace ane_llama {

class Reply {
 public:
  Reply(const Tokenizer& tokenizer, const Ids& prompt, std::vector<std::string> stops,
        size_t expected_tokens);

  // True if the token completes a stop text.
  bool push(int32_t token);
  void finish();
  // The new text that can no longer become a stop text. Valid until the next call.
  const std::string& take();

  std::string text;

 private:
  void append(int32_t token);

  const Tokenizer& tokenizer_;
  std::vector<std::string> stops_;
  Utf8Stream utf8_;
  bool drops_space_;
  size_t shown_ = 0, sure_ = 0;
  std::string fragment_;
};

}  // namespace ane_llama
