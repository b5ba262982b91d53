// Characters, by utf8proc, and regular expressions, by PCRE2.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ane_llama {

inline bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}
std::string replaced(std::string_view text, std::string_view old, std::string_view with);

bool is_utf8(std::string_view text);
// A byte that is not valid UTF-8 counts as a character of its own, with the code -1.
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);
int32_t code_of(std::string_view character);
std::string character_of(int32_t code);

bool is_in_word(std::string_view character);
std::string_view trimmed_left(std::string_view text);
std::string_view trimmed_right(std::string_view text);
std::string normalized(std::string_view text, bool composed, bool compatible);

// Turns bytes into valid UTF-8 as they come. A partial character is held back, and a broken one
// becomes U+FFFD.
class Utf8Stream {
 public:
  void push(std::string_view bytes, std::string& text);
  void flush(std::string& text);

 private:
  std::string held_;
};

class Regex {
 public:
  using Span = std::pair<size_t, size_t>;
  explicit Regex(std::string_view pattern, bool literal = false);
  std::vector<Span> find_all(std::string_view text) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace ane_llama
