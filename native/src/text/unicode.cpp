#include "text/unicode.h"

#include <algorithm>
#include <array>

namespace ane_llama {
namespace {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";
constexpr size_t kLongestCharacter = 4;
// By a character's length: its least code, and the bits that mark its first byte.
constexpr std::array<int32_t, 6> kLeastCodes = {0, 0, 0x80, 0x800, 0x10000, 0x110000};
constexpr std::array<int32_t, 5> kLeadMarks = {0, 0, 0xC0, 0xE0, 0xF0};
constexpr int32_t kContinuationMark = 0x80;
constexpr int32_t kContinuationBits = 6;
constexpr int32_t kContinuationMask = (1 << kContinuationBits) - 1;

bool is_continuation(char byte) {
  return (static_cast<uint8_t>(byte) & ~kContinuationMask) == kContinuationMark;
}

bool is_space(std::string_view character) {
  constexpr std::array<std::pair<int32_t, int32_t>, 10> kSpaces = {{{0x09, 0x0D},
                                                                    {0x1C, 0x20},
                                                                    {0x85, 0x85},
                                                                    {0xA0, 0xA0},
                                                                    {0x1680, 0x1680},
                                                                    {0x2000, 0x200A},
                                                                    {0x2028, 0x2029},
                                                                    {0x202F, 0x202F},
                                                                    {0x205F, 0x205F},
                                                                    {0x3000, 0x3000}}};
  const int32_t code = code_of(character);
  return std::any_of(kSpaces.begin(), kSpaces.end(),
                     [code](auto range) { return code >= range.first && code <= range.second; });
}

// Whether some ending would make these bytes a character.
bool could_complete(std::string_view start) {
  // After any lead byte, one of these two continuation bytes is allowed.
  for (const char filler : {'\x80', '\xA0'}) {
    std::array<char, kLongestCharacter> whole = {filler, filler, filler, filler};
    start.copy(whole.data(), whole.size());
    const Character found = decode_first({whole.data(), whole.size()});
    if (found.code >= 0 && found.length >= start.size()) return true;
  }
  return false;
}

}  // namespace

std::string replaced(std::string_view text, std::string_view old, std::string_view with) {
  std::string result;
  if (old.empty()) return std::string(text);
  for (size_t found = text.find(old); found != std::string_view::npos; found = text.find(old)) {
    result.append(text.substr(0, found)).append(with);
    text.remove_prefix(found + old.size());
  }
  return result.append(text);
}

size_t unfinished_start(std::string_view text, std::string_view wanted) {
  size_t start = text.size() - std::min(text.size(), std::max<size_t>(wanted.size(), 1) - 1);
  while (!starts_with(wanted, text.substr(start))) ++start;
  return start;
}

Character decode_first(std::string_view text) {
  constexpr Character kInvalid = {-1, 1};
  constexpr int32_t kFirstSurrogate = 0xD800;
  constexpr int32_t kLastSurrogate = 0xDFFF;
  if (text.empty()) return kInvalid;
  const int32_t lead = static_cast<uint8_t>(text[0]);
  if (lead < kContinuationMark) return {lead, 1};
  size_t length = kLongestCharacter;
  while (lead < kLeadMarks[length]) --length;
  if (length == 1 || length > text.size()) return kInvalid;
  int32_t code = lead - kLeadMarks[length];
  for (const char byte : text.substr(1, length - 1)) {
    if (!is_continuation(byte)) return kInvalid;
    code = code << kContinuationBits | (byte & kContinuationMask);
  }
  const bool is_surrogate = code >= kFirstSurrogate && code <= kLastSurrogate;
  if (is_surrogate || code < kLeastCodes[length] || code >= kLeastCodes.back()) return kInvalid;
  return {code, length};
}

std::string_view last_character(std::string_view text) {
  size_t start = text.empty() ? 0 : text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  return text.substr(start);
}

void append_character(int32_t code, std::string& text) {
  size_t length = 1;
  while (length < kLongestCharacter && code >= kLeastCodes[length + 1]) ++length;
  size_t shift = kContinuationBits * (length - 1);
  text += static_cast<char>(kLeadMarks[length] | code >> shift);
  while (shift > 0) {
    shift -= kContinuationBits;
    text += static_cast<char>(kContinuationMark | (code >> shift & kContinuationMask));
  }
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const Character found = decode_first(text);
    if (found.code < 0) return false;
    text.remove_prefix(found.length);
  }
  return true;
}

std::string_view trimmed_left(std::string_view text) {
  while (is_space(text)) text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view trimmed_right(std::string_view text) {
  while (is_space(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

void Utf8Stream::push(std::string_view bytes, std::string& text) {
  for (const char byte : bytes) {
    held_ += byte;
    if (held_.size() > 1 && !could_complete(held_)) {
      flush(text);
      held_ = byte;
    }
    if (code_of(held_) >= 0) {
      text += held_;
      held_.clear();
    } else if (!could_complete(held_)) {
      flush(text);
    }
  }
}

void Utf8Stream::flush(std::string& text) {
  if (!held_.empty()) text += kReplacementCharacter;
  held_.clear();
}

}  // namespace ane_llama
