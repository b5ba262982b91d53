#include "text/reasoning.h"

#include <algorithm>

namespace ane_llama {

ThinkTags::ThinkTags(const Tokenizer& tokenizer, const Ids& prompt, bool is_chat)
    : tags(is_chat ? tokenizer.think_tags : tokenizer.own_think_tags) {
  constexpr size_t kPromptEndTokens = 32;  // enough to spell any tag
  Speller speller(tokenizer, {});
  SpelledText end;
  const size_t first = prompt.size() - std::min(prompt.size(), kPromptEndTokens);
  for (size_t index = first; index < prompt.size(); ++index) speller.push(prompt[index], end);
  for (const Tags& each : tokenizer.think_tags) {
    const bool is_open = ends_with(trimmed_right(end.text), each.opening);
    if (is_open && open_closing.empty()) open_closing = each.closing;
  }
}

Splitter::Splitter(const ThinkTags& think, size_t capacity)
    : answer(capacity),
      closing(think.open_closing),
      tags_(think.tags),
      has_reasoned_(!closing.empty()) {
  thoughts_.reserve(capacity);
}

void Splitter::divide() {
  while (closing.empty() ? open() : close()) {
  }
}

void Splitter::finish() {
  if (!closing.empty()) {
    held.append_shown(0, held.size(), thoughts_);
    held.drop_start(held.size());
  }
  release(held.size());
}

bool Splitter::close() {
  const size_t found = held.text.find(closing);
  const size_t end = std::min(found, unfinished_start(held.text, closing));
  held.append_shown(0, end, thoughts_);
  held.drop_start(end);
  if (found != end) return false;
  held.drop_start(closing.size());
  thoughts_ += '\n';
  closing = {};
  return true;
}

bool Splitter::open() {
  const std::string_view text = held.text;
  const size_t first_word = answer.empty() ? text.size() - trimmed_left(text).size() : SIZE_MAX;
  if (!tags_.empty() && first_word == text.size()) return false;
  for (size_t start = 0; start < text.size(); ++start) {
    if (start != first_word && held.is_printed(start)) continue;
    bool may_open = false;
    for (const Tags& each : tags_) {
      may_open = may_open || starts_with(each.opening, text.substr(start));
      if (!starts_with(text.substr(start), each.opening)) continue;
      has_reasoned_ = true;
      closing = each.closing;
      release(start);
      held.drop_start(each.opening.size());
      return true;
    }
    if (!may_open) continue;
    release(start == first_word ? 0 : start);
    return false;
  }
  release(text.size());
  return false;
}

void Splitter::release(size_t count) {
  const std::string_view text = std::string_view(held.text).substr(0, count);
  const size_t space = has_reasoned_ && answer.empty() ? count - trimmed_left(text).size() : 0;
  held.drop_start(space);
  held.move_start(count - space, answer);
}

}  // namespace ane_llama
