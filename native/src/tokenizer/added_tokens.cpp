#include "text/added_tokens.h"

#include <algorithm>

#include "text/unicode.h"

namespace ane_llama {

void TokenFinder::add(const AddedToken& token, int32_t id) {
  if (!token.content.empty()) {
    by_first_byte_[static_cast<uint8_t>(token.content[0])].emplace_back(token, id);
  }
}

const TokenFinder::Entry* TokenFinder::longest(std::string_view text) const {
  const Entry* best = nullptr;
  for (const Entry& entry : by_first_byte_[static_cast<uint8_t>(text[0])]) {
    const std::string& name = entry.first.content;
    const bool is_longest = best == nullptr || name.size() >= best->first.content.size();
    if (is_longest && starts_with(text, name)) best = &entry;
  }
  return best;
}

std::vector<TokenFinder::Part> TokenFinder::split(std::string_view text) const {
  std::vector<Part> parts;
  size_t done = 0;
  for (size_t end = 0; end < text.size();) {
    const size_t start = end;
    const Entry* found = longest(text.substr(start));
    end += found == nullptr ? 1 : found->first.content.size();
    if (found == nullptr || found->second == kNoId) continue;
    const AddedToken& token = found->first;
    const std::string_view before = last_character(text.substr(0, start));
    const std::string_view rest = text.substr(end);
    if (token.special && start > 0 && text[start - 1] == kEscape) continue;
    if (token.single_word && (is_in_word(before) || is_in_word(first_character(rest)))) continue;
    const std::string_view run = text.substr(done, std::max(start, done) - done);
    parts.push_back({token.lstrip ? trimmed_right(run) : run, kNoId});
    parts.push_back({{}, found->second});
    done = token.rstrip ? text.size() - trimmed_left(rest).size() : end;
  }
  parts.push_back({text.substr(done), kNoId});
  return parts;
}

}  // namespace ane_llama
