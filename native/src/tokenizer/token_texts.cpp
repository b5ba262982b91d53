#include "tokenizer/token_texts.h"

#include <algorithm>

namespace ane_llama {

TokenTexts::TokenTexts(const Arrays& arrays)
    : bytes_(arrays.get<char>("texts")),
      starts_(arrays.get<int32_t>("text_starts")),
      by_text_(arrays.get<int32_t>("by_text")),
      unsplit_(arrays.get_or_empty<int32_t>("unsplit")) {
  require(starts_.size() > 1, "its tokenizer has no token");
}

std::string_view TokenTexts::operator[](int32_t id) const {
  const auto index = static_cast<size_t>(id);
  const auto start = static_cast<size_t>(starts_[index]);
  const auto end = static_cast<size_t>(starts_[index + 1]);
  require(start <= end && end <= bytes_.size(), "its tokenizer has a text out of range");
  return {bytes_.begin() + start, end - start};
}

TokenTexts::Run TokenTexts::starting_with(std::string_view start, Run among) const {
  const auto head = [&](int32_t id) { return (*this)[id].substr(0, start.size()); };
  const int32_t* first =
      std::partition_point(among.first, among.last, [&](int32_t id) { return head(id) < start; });
  return {first,
          std::partition_point(first, among.last, [&](int32_t id) { return head(id) == start; })};
}

int32_t TokenTexts::find(std::string_view text) const {
  const int32_t* found = std::partition_point(by_text_.begin(), by_text_.end(),
                                              [&](int32_t id) { return (*this)[id] < text; });
  return found != by_text_.end() && (*this)[*found] == text ? *found : kNoId;
}

size_t TokenTexts::unsplit_length(std::string_view text) const {
  size_t longest = 0;
  for_each_start(text, {unsplit_.begin(), unsplit_.end()},
                 [&longest](int32_t /*id*/, size_t length) { longest = length; });
  return longest;
}

}  // namespace ane_llama
