#include "text/spelled_text.h"

namespace ane_llama {

SpelledText::SpelledText(size_t capacity) {
  text.reserve(capacity);
  printed.reserve(capacity);
}

void SpelledText::move_start(size_t count, SpelledText& other) {
  other.text.append(text, 0, count);
  other.printed.append(printed, 0, count);
  drop_start(count);
}

void SpelledText::drop_start(size_t count) {
  text.erase(0, count);
  printed.erase(0, count);
}

void SpelledText::append_shown(size_t start, size_t end, std::string& shown) const {
  for (size_t place = start; place < end; ++place) {
    if (is_printed(place)) shown += text[place];
  }
}

size_t SpelledText::place_of(size_t shown_place) const {
  for (size_t place = 0; place < size(); ++place) {
    if (is_printed(place) && shown_place-- == 0) return place;
  }
  return size();
}

// The prompt decides about the first space, and may end inside a character.
Speller::Speller(const Tokenizer& tokenizer, const Ids& prompt)
    : tokenizer_(tokenizer), drops_space_(tokenizer.adds_space) {
  SpelledText passed;
  for (const int32_t token : prompt) push(token, passed);
}

void Speller::push(int32_t token, SpelledText& spelled) {
  const std::string_view name = tokenizer_.special_name(token);
  std::string_view bytes = tokenizer_.token_bytes(token);
  if (!bytes.empty() && std::exchange(drops_space_, false)) remove_start(bytes, " ");
  spelled.text += name;
  utf8_.push(bytes, spelled.text);
  spelled.printed.resize(spelled.size(), name.empty() ? 1 : 0);
}

void Speller::flush(SpelledText& spelled) {
  utf8_.flush(spelled.text);
  spelled.printed.resize(spelled.size(), 1);
}

}  // namespace ane_llama
