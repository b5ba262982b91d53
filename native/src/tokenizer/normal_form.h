// Unicode's normalization, by the tables that export took from the tokenizer's own library.
#pragma once

#include <algorithm>

#include "file/tables.h"

namespace ane_llama {

class NormalForm {
 public:
  NormalForm(const Arrays& arrays, const Json& step);
  std::string of(std::string_view text) const;

 private:
  using Codes = std::vector<int32_t>;

  void decompose(int32_t code, Codes& codes) const;
  void compose(Codes& codes) const;
  int32_t combining_class(int32_t code) const;
  // -1 if the two stay apart.
  int32_t composed(int32_t left, int32_t right) const;

  Array<std::array<int32_t, 2>> decompositions_, classes_;
  Array<std::array<int32_t, 3>> compositions_;
  bool composes_;
};

// In rows that are sorted by their first value: the first with that value, or else one beyond.
inline const std::array<int32_t, 2>* first_row(const Array<std::array<int32_t, 2>>& rows,
                                               int32_t key) {
  return std::partition_point(rows.begin(), rows.end(),
                              [key](const auto& row) { return row[0] < key; });
}

}  // namespace ane_llama
