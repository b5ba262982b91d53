#include "text/reply.h"

#include <algorithm>

namespace ane_llama {
namespace {

// Memory is reserved by these, so that a step allocates none.
constexpr size_t kBytesPerToken = 8;
constexpr size_t kFragmentBytes = 4096;

using Stops = std::vector<std::string>;

size_t find_stop(std::string_view text, const Stops& stops, size_t start) {
  size_t first = std::string_view::npos;
  for (const std::string& stop : stops) first = std::min(first, text.find(stop, start));
  return first;
}

// Where the text's end begins to spell a stop text, or else the text's length.
size_t find_unfinished_stop(std::string_view text, const Stops& stops, size_t start) {
  for (; start < text.size(); ++start) {
    for (const std::string& stop : stops) {
      if (starts_with(stop, text.substr(start))) return start;
    }
  }
  return text.size();
}

}  // namespace

Reply::Reply(const Tokenizer& tokenizer, const Ids& prompt, const std::vector<std::string>& stops,
             size_t expected_tokens)
    : tokenizer_(tokenizer), drops_space_(tokenizer.adds_space) {
  for (const std::string& stop : stops) {
    Stops& kind = tokenizer.holds_special_name(stop) ? spelled_stops_ : shown_stops_;
    kind.push_back(stop);
  }
  // The prompt decides about the first space, and may end inside a character.
  for (const int32_t token : prompt) append_shown(token);
  text.clear();
  text.reserve(kBytesPerToken * expected_tokens);
  fragment_.reserve(kFragmentBytes);
  spelled_.reserve(kFragmentBytes);
  shown_places_.reserve(kFragmentBytes);
}

bool Reply::push(int32_t token) {
  const size_t shown_start = text.size();
  append_shown(token);
  append_spelled(token, shown_start);
  const size_t cut = first_stop();
  if (cut == std::string::npos) {
    release_sure_text();
    return false;
  }
  utf8_.flush(text);
  text.resize(cut);
  sure_ = cut;
  return true;
}

void Reply::finish() {
  utf8_.flush(text);
  sure_ = text.size();
}

const std::string& Reply::take() {
  fragment_.assign(text, taken_, sure_ - taken_);
  taken_ = sure_;
  return fragment_;
}

void Reply::append_shown(int32_t token) {
  std::string_view bytes = tokenizer_.token_bytes(token);
  if (bytes.empty()) return;
  if (drops_space_ && bytes.front() == ' ') bytes.remove_prefix(1);
  drops_space_ = false;
  utf8_.push(bytes, text);
}

// A token has either a special name or shown text.
void Reply::append_spelled(int32_t token, size_t shown_start) {
  spelled_ += tokenizer_.special_name(token);
  shown_places_.resize(spelled_.size(), shown_start);
  for (size_t place = shown_start; place < text.size(); ++place) {
    spelled_ += text[place];
    shown_places_.push_back(place);
  }
}

size_t Reply::shown_place(size_t spelled_place) const {
  return spelled_place < spelled_.size() ? shown_places_[spelled_place] : text.size();
}

size_t Reply::first_stop() const {
  const size_t shown = find_stop(text, shown_stops_, sure_);
  const size_t spelled = find_stop(spelled_, spelled_stops_, 0);
  return spelled == std::string::npos ? shown : std::min(shown, shown_place(spelled));
}

void Reply::release_sure_text() {
  const size_t shown = find_unfinished_stop(text, shown_stops_, sure_);
  const size_t spelled = find_unfinished_stop(spelled_, spelled_stops_, 0);
  sure_ = std::min(shown, shown_place(spelled));
  spelled_.erase(0, spelled);
  shown_places_.erase(shown_places_.begin(),
                      shown_places_.begin() + static_cast<ptrdiff_t>(spelled));
}

}  // namespace ane_llama
