#include "text/reply.h"

#include <algorithm>

namespace ane_llama {

Reply::Reply(const Tokenizer& tokenizer, const Ids& prompt, const std::vector<std::string>& stops,
             const ThinkTags& think, size_t expected_tokens)
    : speller_(tokenizer, prompt), sure_(think, kBytesPerToken * expected_tokens) {
  for (const std::string& stop : stops) {
    (tokenizer.holds_special_name(stop) ? spelled_stops_ : shown_stops_).push_back(stop);
  }
  for (std::string* text : {&whole.text, &whole.reasoning})
    text->reserve(kBytesPerToken * expected_tokens);
  for (std::string* text : {&fragment_.text, &fragment_.reasoning, &shown_})
    text->reserve(kFragmentBytes);
}

template <class Find>
size_t Reply::earliest(Find find) {
  shown_.clear();
  unsure_.append_shown(0, unsure_.size(), shown_);
  size_t first = unsure_.size();
  for (const std::string& stop : spelled_stops_) first = std::min(first, find(unsure_.text, stop));
  for (const std::string& stop : shown_stops_)
    first = std::min(first, unsure_.place_of(find(shown_, stop)));
  return first;
}

bool Reply::push(int32_t token) {
  speller_.push(token, unsure_);
  const size_t cut =
      earliest([](std::string_view text, std::string_view stop) { return text.find(stop); });
  const bool stops = cut < unsure_.size();
  unsure_.move_start(stops ? cut : earliest(unfinished_start), sure_.held);
  sure_.divide();
  if (stops) {
    speller_.flush(unsure_);
    unsure_.drop_start(unsure_.size());
  }
  return stops;
}

void Reply::finish() {
  speller_.flush(unsure_);
  unsure_.move_start(unsure_.size(), sure_.held);
  sure_.divide();
  sure_.finish();
}

const Fragment& Reply::take(std::optional<size_t> calls_start) {
  std::string_view answer = sure_.answer.text;
  if (calls_start) answer = trimmed_right(answer.substr(0, *calls_start));
  fragment_.reasoning = sure_.reasoning().substr(whole.reasoning.size());
  fragment_.text.clear();
  sure_.answer.append_shown(taken_, answer.size(), fragment_.text);
  taken_ = std::max(taken_, answer.size());
  whole.reasoning += fragment_.reasoning;
  whole.text += fragment_.text;
  return fragment_;
}

}  // namespace ane_llama
