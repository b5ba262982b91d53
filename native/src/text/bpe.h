// Byte-pair encoding, as tokenizer.json and tiktoken share it.
#pragma once

#include <functional>
#include <string_view>
#include <unordered_map>

#include "error.h"
#include "text/added_tokens.h"

namespace ane_llama {

// A vocabulary's tokens, by id and by spelling.
class Spellings {
 public:
  Spellings() = default;
  Spellings(const Spellings&) = delete;
  Spellings& operator=(const Spellings&) = delete;
  void assign(std::vector<std::string> by_id);

  int32_t size() const { return static_cast<int32_t>(by_id_.size()); }
  // Less than size() where ids are left out.
  int32_t count() const { return static_cast<int32_t>(ids_.size()); }
  std::string_view operator[](int32_t id) const {
    return id < size() ? by_id_[id] : std::string_view();
  }
  int32_t find(std::string_view spelling) const;

 private:
  std::vector<std::string> by_id_;
  std::unordered_map<std::string_view, int32_t> ids_;
};

struct Merge {
  int32_t rank;
  int32_t id;  // kNoId for a pair that stays apart
};

// Joins the neighbours of lowest rank, the leftmost first, until none can be; then appends what is
// left to `ids`.
void merge_pairs(Ids symbols, const std::function<Merge(int32_t, int32_t)>& merge_of, Ids& ids);

}  // namespace ane_llama
