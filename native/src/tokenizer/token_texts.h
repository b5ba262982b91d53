// The bytes of each token, and tokens by their bytes.
#pragma once

#include "file/tables.h"

namespace ane_llama {

constexpr int32_t kNoId = -1;

class TokenTexts {
 public:
  // Ids in the order of their texts.
  struct Run {
    const int32_t *first, *last;

    const int32_t* begin() const { return first; }
    const int32_t* end() const { return last; }
    bool empty() const { return first == last; }
  };

  explicit TokenTexts(const Arrays& arrays);

  size_t size() const { return starts_.size() - 1; }
  std::string_view operator[](int32_t id) const;
  // All that have a text.
  Run sorted() const { return {by_text_.begin(), by_text_.end()}; }
  Run starting_with(std::string_view start, Run among) const;
  // The lowest in `sorted` with just this text, or kNoId.
  int32_t find(std::string_view text) const;
  // The length of the longest piece that is never divided, with which the text begins; or 0.
  size_t unsplit_length(std::string_view text) const;

  // Calls `work` with each token that begins the text, and its length; the shortest first.
  template <class Work>
  void for_each_start(std::string_view text, Run among, Work work) const {
    for (size_t length = 1; length <= text.size(); ++length) {
      among = starting_with(text.substr(0, length), among);
      if (among.empty()) return;
      if ((*this)[*among.first].size() == length) work(*among.first, length);
    }
  }

 private:
  Array<char> bytes_;
  Array<int32_t> starts_, by_text_, unsplit_;
};

}  // namespace ane_llama
