#include "grammar/token_masks.h"

#include <algorithm>

#include "text/unicode.h"

namespace ane_llama {

TokenMasks::State TokenMasks::after(State state, int32_t token) {
  const std::string_view bytes = tokenizer_.token_bytes(token);
  return bytes.empty() ? automaton_.after(state, kBytes + token) : automaton_.after(state, bytes);
}

TokenMasks::State TokenMasks::after_text(State state, std::string_view text) {
  while (!text.empty()) {
    const AddedToken* special = tokenizer_.special_at(text);
    state =
        special != nullptr ? after(state, special->id) : automaton_.after(state, text.substr(0, 1));
    text.remove_prefix(special != nullptr ? special->content.size() : 1);
  }
  return state;
}

const std::vector<bool>& TokenMasks::allowed(State state) {
  constexpr size_t kMostMasks = 64;
  if (const auto known = masks_.find(state); known != masks_.end()) return known->second;
  std::vector<bool> mask(size_);
  const auto allow = [&](int32_t id) {
    if (static_cast<size_t>(id) < size_) mask[id] = true;
  };
  const TokenTexts& texts = tokenizer_.texts();
  for (size_t byte = 0; byte < kBytes; ++byte) {
    if (!automaton_.next_bytes(state)[byte]) continue;
    for (const int32_t id :
         texts.starting_with(std::string(1, static_cast<char>(byte)), texts.sorted())) {
      const bool fits = automaton_.after(state, texts[id]) != Automaton::kDead;
      if (fits && tokenizer_.special_name(id).empty()) allow(id);
    }
  }
  for (const int32_t id : automaton_.next_specials(state)) allow(id);
  if (masks_.size() == kMostMasks) masks_.clear();
  return masks_[state] = std::move(mask);
}

// Empty if no ids spell just this text. A tokenizer may add a space, or normalize.
Ids TokenMasks::spelling_of(const std::string& text) const {
  for (const char* before : {"", "\n"}) {
    const Ids ids = tokenizer_.encode_escaped(tokenizer_.escape(before + text), /*first=*/false);
    std::string spelled;
    for (auto id = ids.rbegin(); id != ids.rend() && spelled.size() < text.size();) {
      spelled.insert(0, tokenizer_.token_bytes(*id++));
      if (spelled == text) return {id.base(), ids.end()};
    }
  }
  return {};
}

bool TokenMasks::could_run_past(State state, std::string_view text) {
  const TokenTexts& texts = tokenizer_.texts();
  const TokenTexts::Run longer = texts.starting_with(text, texts.sorted());
  return std::any_of(longer.begin(), longer.end(), [&](int32_t id) {
    return texts[id].size() > text.size() && after(state, id) != Automaton::kDead;
  });
}

int32_t TokenMasks::forced(State state) {
  constexpr size_t kLongestForced = 256;
  std::string text;
  std::vector<State> states = {state};  // before each byte
  while (text.size() < kLongestForced) {
    const std::bitset<kBytes> bytes = automaton_.next_bytes(states.back());
    const bool has_others =
        automaton_.may_end(states.back()) || !automaton_.next_specials(states.back()).empty();
    if (has_others || bytes.count() != 1) break;
    Symbol byte = 0;
    while (!bytes[byte]) ++byte;
    text += static_cast<char>(byte);
    states.push_back(automaton_.after(states.back(), byte));
  }
  const Ids ids = !text.empty() && is_utf8(text) ? spelling_of(text) : Ids();
  if (ids.empty() || static_cast<size_t>(ids[0]) >= size_) return kNoId;
  for (size_t start = 0; start < tokenizer_.token_bytes(ids[0]).size(); ++start) {
    if (could_run_past(states[start], std::string_view(text).substr(start))) return kNoId;
  }
  return ids[0];
}

}  // namespace ane_llama
