// Dividing a reply, as it comes, into reasoning and the answer. ane_llama/runtime/reasoning.py is
// the reference.
#pragma once

#include "text/spelled_text.h"

namespace ane_llama {

struct ThinkTags {
  ThinkTags() = default;
  // In a chat the usual tags count too. After a plain prompt, only the model's own do.
  ThinkTags(const Tokenizer& tokenizer, const Ids& prompt, bool is_chat);

  std::vector<Tags> tags;
  std::string open_closing;  // of reasoning that the prompt has opened
};

// An opening tag counts before the answer, and anywhere if it is a special token. The reasoning
// and the answer only grow, and leave out the white space around the reasoning.
class Splitter {
 public:
  // It keeps a reference to `think`.
  Splitter(const ThinkTags& think, size_t capacity);

  // Takes what it can of `held`.
  void divide();
  void finish();
  std::string_view reasoning() const { return trimmed_right(trimmed_left(thoughts_)); }

  SpelledText held;  // new text, and what may yet be a tag
  SpelledText answer;
  std::string_view closing;  // while reasoning is open

 private:
  bool open();
  bool close();
  void release(size_t count);

  const std::vector<Tags>& tags_;
  std::string thoughts_;
  bool has_reasoned_;
};

}  // namespace ane_llama
