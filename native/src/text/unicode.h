// UTF-8. All other facts about characters come from the file's tables.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ane_llama {

inline bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}
inline bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}
inline bool remove_start(std::string_view& text, std::string_view start) {
  const bool found = starts_with(text, start);
  if (found) text.remove_prefix(start.size());
  return found;
}
std::string replaced(std::string_view text, std::string_view old, std::string_view with);
// Where the text's end begins to spell `wanted`, or else the text's length.
size_t unfinished_start(std::string_view text, std::string_view wanted);

// A byte that is not valid UTF-8 counts as a character of its own, with the code -1.
struct Character {
  int32_t code;
  size_t length;
};
Character decode_first(std::string_view text);
inline int32_t code_of(std::string_view text) { return decode_first(text).code; }
inline std::string_view first_character(std::string_view text) {
  return text.substr(0, decode_first(text).length);
}
std::string_view last_character(std::string_view text);
void append_character(int32_t code, std::string& text);
bool is_utf8(std::string_view text);

// Of white space, as Python's str.strip knows it.
std::string_view trimmed_left(std::string_view text);
std::string_view trimmed_right(std::string_view text);

// Turns bytes into valid UTF-8 as they come. A partial character is held back, and a broken one
// becomes U+FFFD.
class Utf8Stream {
 public:
  void push(std::string_view bytes, std::string& text);
  void flush(std::string& text);

 private:
  std::string held_;
};

}  // namespace ane_llama
