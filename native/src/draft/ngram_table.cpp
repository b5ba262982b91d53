#include "draft/ngram_table.h"

#include <algorithm>
#include <cmath>

#include "error.h"

namespace ane_llama {
namespace {

constexpr const char* kBadDraftId = "its drafter has an id out of range";

}  // namespace

// The strength is the probability's fourth root, so that agreement between sources counts for more
// than confidence.
uint32_t as_proposal(int32_t id, float probability) {
  constexpr float kFull = kFullStrength;
  const float strength = std::sqrt(std::sqrt(probability)) * kFull;
  if (std::isnan(strength) || strength < 1) return 0;
  const auto whole_strength = static_cast<uint32_t>(std::min(strength, kFull));
  return static_cast<uint32_t>(id) << kStrengthBits | whole_strength;
}

NgramTable::NgramTable(const Tables& stored, size_t vocab_size)
    : contexts_(stored.arrays.get<int64_t>("contexts")),
      proposals_(stored.arrays.get<uint32_t>("proposals").rows<kWidth>()),
      stand_ins_(stored.arrays.get<int32_t>("stand_ins")),
      vocab_size_(vocab_size),
      scorer_(stored.arrays) {
  common_ = checked(stored.arrays.get<uint32_t>("common").rows<kWidth>()[0]);
}

const Proposals& NgramTable::checked(const Proposals& proposals) const {
  for (const uint32_t each : proposals) require(each >> kStrengthBits < vocab_size_, kBadDraftId);
  return proposals;
}

const Proposals* NgramTable::find(uint64_t key) const {
  const auto context = static_cast<int64_t>(key);
  const int64_t* row = std::lower_bound(contexts_.begin(), contexts_.end(), context);
  if (row == contexts_.end() || *row != context) return nullptr;
  return &checked(proposals_[row - contexts_.begin()]);
}

int32_t NgramTable::stand_in(uint32_t token) const {
  require(static_cast<size_t>(stand_ins_[token]) < vocab_size_, kBadDraftId);
  return stand_ins_[token];
}

}  // namespace ane_llama
