#include "tokenizer/added_tokens.h"

#include <algorithm>

#include "text/unicode.h"
#include "tokenizer/pattern.h"

namespace ane_llama {

AddedToken::AddedToken(const Json& stored, std::string_view key)
    : content(stored[key].text()),
      id(stored["id"].integer(0, INT32_MAX)),
      special(stored["special"].is_true()),
      single_word(stored["single_word"].is_true()),
      lstrip(stored["lstrip"].is_true()),
      rstrip(stored["rstrip"].is_true()) {}

void TokenFinder::add(AddedToken token) {
  if (token.content.empty()) return;
  const auto first_byte = static_cast<uint8_t>(token.content[0]);
  by_first_byte_[first_byte].push_back(std::move(token));
}

const AddedToken* TokenFinder::longest(std::string_view text) const {
  const AddedToken* best = nullptr;
  for (const AddedToken& token : by_first_byte_[static_cast<uint8_t>(text[0])]) {
    const bool is_longest = best == nullptr || token.content.size() >= best->content.size();
    if (is_longest && starts_with(text, token.content)) best = &token;
  }
  return best;
}

std::vector<TokenFinder::Part> TokenFinder::split(std::string_view text) const {
  const auto is_in_word = [this](std::string_view character) {
    return is_in_class(word_class_, code_of(character));
  };
  std::vector<Part> parts;
  size_t done = 0;
  for (size_t end = 0; end < text.size();) {
    const size_t start = end;
    const AddedToken* found = longest(text.substr(start));
    end += found == nullptr ? 1 : found->content.size();
    if (found == nullptr || found->id == kNoId) continue;
    const AddedToken& token = *found;
    const std::string_view before = last_character(text.substr(0, start));
    const std::string_view rest = text.substr(end);
    if (token.special && start > 0 && text[start - 1] == kEscape) continue;
    if (token.single_word && (is_in_word(before) || is_in_word(first_character(rest)))) continue;
    const std::string_view run = text.substr(done, std::max(start, done) - done);
    parts.push_back({token.lstrip ? trimmed_right(run) : run, kNoId});
    parts.push_back({{}, token.id});
    done = token.rstrip ? text.size() - trimmed_left(rest).size() : end;
  }
  parts.push_back({text.substr(done), kNoId});
  return parts;
}

}  // namespace ane_llama
