// The text of a generation as it may be shown: valid UTF-8, and cut at a stop text.
#pragma once

#include "text/tokenizer.h"
#include "text/unicode.h"

namespace ane_llama {

// A stop text that holds a special token's name is looked for with those tokens spelled out. Any
// other is looked for in the text as it is shown.
class Reply {
 public:
  Reply(const Tokenizer& tokenizer, const Ids& prompt, const std::vector<std::string>& stops,
        size_t expected_tokens);

  // True if the token completes a stop text.
  bool push(int32_t token);
  void finish();
  // The new text that can no longer become a stop text. Valid until the next call.
  const std::string& take();

  std::string text;

 private:
  void append_shown(int32_t token);
  void append_spelled(int32_t token, size_t shown_start);
  // Where a place in `spelled_` is in `text`.
  size_t shown_place(size_t spelled_place) const;
  // In `text`, or npos.
  size_t first_stop() const;
  void release_sure_text();

  const Tokenizer& tokenizer_;
  std::vector<std::string> shown_stops_;
  std::vector<std::string> spelled_stops_;
  Utf8Stream utf8_;
  bool drops_space_;
  size_t sure_ = 0;   // no stop text begins before this place in `text`
  size_t taken_ = 0;  // of `text`
  std::string fragment_;
  // The end of the reply with special tokens by their names, from where a stop text could begin.
  std::string spelled_;
  std::vector<size_t> shown_places_;  // for each byte of `spelled_`
};

}  // namespace ane_llama
