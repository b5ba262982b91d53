// Tokens that are found whole in a text, before the vocabulary sees what lies between them.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ane_llama {

// Put before a special token's name, it keeps the name text. No valid UTF-8 holds this byte.
constexpr char kEscape = '\xFF';
constexpr int32_t kNoId = -1;
constexpr int32_t kMostIds = 1 << 21;

struct AddedToken {
  std::string content;
  bool special = false;
  bool single_word = false;  // not found inside a word
  bool lstrip = false;       // takes the white space before it
  bool rstrip = false;       // and after it
  std::optional<bool> normalized = std::nullopt;

  bool is_normalized() const { return normalized.value_or(!special); }
};
using AddedTokens = std::map<int32_t, AddedToken>;

class TokenFinder {
 public:
  struct Part {
    std::string_view text;
    int32_t id;  // kNoId for a run of text
  };

  // With kNoId, the token's name stays text, and hides any token inside it.
  void add(const AddedToken& token, int32_t id);
  bool starts_one(std::string_view text) const { return longest(text) != nullptr; }
  // The tokens, and the runs of text around them, empty ones too.
  std::vector<Part> split(std::string_view text) const;

 private:
  using Entry = std::pair<AddedToken, int32_t>;
  const Entry* longest(std::string_view text) const;
  std::array<std::vector<Entry>, 256> by_first_byte_;
};

}  // namespace ane_llama
