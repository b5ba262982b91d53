#include "text/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <array>
#include <cstdlib>

#include "error.h"

namespace ane_llama {
namespace {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";
constexpr size_t kLongestCharacter = 4;

const uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.empty() ? "" : text.data());
}

// Its length is negative if it is not valid.
std::pair<int32_t, utf8proc_ssize_t> decode_first(std::string_view text) {
  int32_t code = -1;
  const utf8proc_ssize_t length =
      utf8proc_iterate(bytes_of(text), static_cast<utf8proc_ssize_t>(text.size()), &code);
  return {length > 0 ? code : -1, length};
}

// As Python's str.isspace.
bool is_space(std::string_view character) {
  constexpr int32_t kFileSeparator = 0x1C;
  constexpr int32_t kNextLine = 0x85;
  const int32_t code = code_of(character);
  if (code >= '\t' && code <= '\r') return true;
  if (code >= kFileSeparator && code <= ' ') return true;
  const utf8proc_category_t kind = utf8proc_category(code);
  const bool is_separator = kind >= UTF8PROC_CATEGORY_ZS && kind <= UTF8PROC_CATEGORY_ZP;
  return is_separator || code == kNextLine;
}

bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0U) == 0x80U; }

// Whether some ending would make these bytes a character.
bool could_complete(std::string_view start) {
  // After any lead byte, one of these two continuation bytes is allowed.
  for (const char filler : {'\x80', '\xA0'}) {
    std::array<char, kLongestCharacter> whole = {filler, filler, filler, filler};
    start.copy(whole.data(), whole.size());
    const utf8proc_ssize_t length = decode_first({whole.data(), whole.size()}).second;
    if (length >= static_cast<utf8proc_ssize_t>(start.size())) return true;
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

bool is_utf8(std::string_view text) {
  for (; !text.empty(); text.remove_prefix(first_character(text).size())) {
    if (code_of(text) < 0) return false;
  }
  return true;
}

std::string_view first_character(std::string_view text) {
  return text.substr(0, std::max<utf8proc_ssize_t>(decode_first(text).second, 1));
}

std::string_view last_character(std::string_view text) {
  size_t start = text.empty() ? 0 : text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  return text.substr(start);
}

int32_t code_of(std::string_view character) { return decode_first(character).first; }

std::string character_of(int32_t code) {
  std::array<uint8_t, kLongestCharacter> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
}

bool is_in_word(std::string_view character) {
  const utf8proc_category_t kind = utf8proc_category(code_of(character));
  const bool letter_mark_or_number = kind >= UTF8PROC_CATEGORY_LU && kind <= UTF8PROC_CATEGORY_NO;
  return letter_mark_or_number || character == "_";
}

std::string_view trimmed_left(std::string_view text) {
  while (is_space(first_character(text))) text.remove_prefix(first_character(text).size());
  return text;
}

std::string_view trimmed_right(std::string_view text) {
  while (is_space(last_character(text))) text.remove_suffix(last_character(text).size());
  return text;
}

std::string normalized(std::string_view text, bool composed, bool compatible) {
  int options = UTF8PROC_STABLE;
  options |= composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE;
  if (compatible) options |= UTF8PROC_COMPAT;
  uint8_t* made = nullptr;
  const utf8proc_ssize_t length =
      utf8proc_map(bytes_of(text), static_cast<utf8proc_ssize_t>(text.size()), &made,
                   static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<uint8_t, decltype(&std::free)> owner(made, std::free);
  require(length >= 0, "its tokenizer cannot normalize a text");
  return {made, made + length};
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

Regex::Regex(std::string_view pattern, bool literal) {
  std::string source(pattern);
  uint32_t options = PCRE2_UTF;
  if (literal) {
    options |= PCRE2_LITERAL;
  } else {
    options |= PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C;
    // PCRE2's \s also takes U+180E, which the tokenizers' own engines do not.
    source = replaced(source, "\\s", "\\p{White_Space}");
    source = replaced(source, "\\S", "\\P{White_Space}");
  }
  int error = 0;
  size_t place = 0;
  pcre2_code* code =
      pcre2_compile(bytes_of(source), source.size(), options, &error, &place, nullptr);
  if (code == nullptr) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                "PCRE2 cannot read a pattern of the tokenizer. Run the file from Python.");
  }
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
}

std::vector<Regex::Span> Regex::find_all(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match) throw std::bad_alloc();
  std::vector<Span> spans;
  for (size_t start = 0; start < text.size(); start = spans.back().second) {
    // The text is checked for UTF-8 only once.
    const uint32_t options = start == 0 ? PCRE2_NOTEMPTY : PCRE2_NOTEMPTY | PCRE2_NO_UTF_CHECK;
    const int found = pcre2_match(static_cast<pcre2_code*>(code_.get()), bytes_of(text),
                                  text.size(), start, options, match.get(), nullptr);
    if (found == PCRE2_ERROR_NOMATCH) break;
    if (found < 0) {
      throw Error(ANE_LLAMA_FAILED, "the tokenizer's pattern gave up on this text. Shorten it.");
    }
    const size_t* ends = pcre2_get_ovector_pointer(match.get());
    spans.emplace_back(ends[0], ends[1]);
  }
  return spans;
}

}  // namespace ane_llama
