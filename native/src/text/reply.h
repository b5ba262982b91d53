// The text of a generation as it may be shown: cut at a stop text, and with its reasoning apart.
#pragma once

#include "text/reasoning.h"

namespace ane_llama {

struct Fragment {
  std::string reasoning, text;
};

// A stop text that holds a special token's name is looked for with those tokens spelled out. Any
// other is looked for in the text as it is shown.
class Reply {
 public:
  // It keeps a reference to `think`.
  Reply(const Tokenizer& tokenizer, const Ids& prompt, const std::vector<std::string>& stops,
        const ThinkTags& think, size_t expected_tokens);

  // True if the token completes a stop text.
  bool push(int32_t token);
  void finish();
  // What is new, and can no longer become a stop text or a tag. Tool calls may begin at
  // `calls_start` of the answer, and the white space before that is theirs. Valid until the next
  // call.
  const Fragment& take(std::optional<size_t> calls_start = std::nullopt);

  Fragment whole;  // all that was taken

 private:
  // The earliest place in `unsure_` that `find` gives for a stop text, or its size.
  template <class Find>
  size_t earliest(Find find);

  std::vector<std::string> shown_stops_, spelled_stops_;
  Speller speller_;
  SpelledText unsure_;
  Splitter sure_;     // no stop text begins in what it is given
  size_t taken_ = 0;  // of the answer
  std::string shown_;
  Fragment fragment_;
};

}  // namespace ane_llama
