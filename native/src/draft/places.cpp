#include "draft/places.h"

#include <algorithm>

#include "step/top.h"

namespace ane_llama {
namespace {

constexpr float kRanksPerChance = 0x1p30F;

float chance_of(uint32_t proposal) {
  const float root = static_cast<float>(proposal & kFullStrength) / kFullStrength;
  return root * root * root * root;
}

}  // namespace

Places::Places(size_t rows) : depths_(rows) {
  by_place_.reserve(rows);
  gathered_.reserve(rows * kWidth);
}

void Places::learn(const Rows& rows, const std::vector<Proposals>& proposals, size_t kept) {
  const size_t count = rows.tokens.size();
  for (size_t row = 1; row < count; ++row) depths_[row] = depths_[rows.parents[row]] + 1;
  by_place_.clear();
  for (size_t depth = kept - 1;; ++depth) {
    gathered_.clear();
    for (size_t row = 0; row < count; ++row) {
      if (depths_[row] != depth) continue;
      gathered_.insert(gathered_.end(), proposals[row].begin(), proposals[row].end());
    }
    if (gathered_.empty()) return;
    by_place_.push_back(mean_of_gathered());
  }
}

Proposals Places::mean_of_gathered() {
  const float share_of_a_row = static_cast<float>(kWidth) / static_cast<float>(gathered_.size());
  std::sort(gathered_.begin(), gathered_.end());  // by id
  Leaders best(0);
  for (auto next = gathered_.begin(); next != gathered_.end();) {
    const uint32_t id = *next >> kStrengthBits;
    float sum = 0;
    for (; next != gathered_.end() && *next >> kStrengthBits == id; ++next) sum += chance_of(*next);
    const auto rank = static_cast<int32_t>(sum * share_of_a_row * kRanksPerChance);
    if (best.takes(rank)) best.insert(rank, id);
  }
  Proposals means{};
  for (size_t rank = 0; rank < kWidth; ++rank) {
    const float chance = static_cast<float>(best.ranks[rank]) / kRanksPerChance;
    means[rank] = as_proposal(best.places[rank], std::min(chance, 1.0F));
  }
  return means;
}

}  // namespace ane_llama
