#include "draft/ngram_table.h"

#include <algorithm>
#include <cmath>

#include "error.h"

namespace ane_llama {
namespace {

constexpr int32_t kLargestVote = 255;
constexpr float kCertain = 255;  // a stored chance of 1
constexpr const char* kSizesDisagree = "its drafter's sizes disagree";

Ids read_drafter_ids(const Files& arrays, const std::string& name, size_t vocab_size) {
  Ids ids = read_array<int32_t>(arrays, name, "<i4");
  for (const int32_t id : ids) {
    require(static_cast<size_t>(id) < vocab_size, "its drafter has an id out of range");
  }
  return ids;
}

Votes read_votes(const Files& arrays) {
  const auto by_source = read_array<int32_t>(arrays, "votes", "<i4");
  const auto unknown = read_array<int32_t>(arrays, "unknown_votes", "<i4");
  require(by_source.size() == kSources && unknown.size() == 1, kSizesDisagree);
  Votes votes;
  for (size_t source = 0; source < kSources; ++source) {
    const int32_t vote = by_source[source];
    require(vote >= 0 && vote <= kLargestVote, "its drafter has a vote out of range");
    votes.by_source[source] = vote;
  }
  votes.unknown = unknown[0];
  return votes;
}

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

NgramTable::NgramTable(const Files& arrays, size_t vocab_size)
    : stand_ins_(read_drafter_ids(arrays, "stand_ins", vocab_size)), votes_(read_votes(arrays)) {
  const auto contexts = read_array<uint64_t>(arrays, "contexts", "<i8");
  const Ids ids = read_drafter_ids(arrays, "ids", vocab_size);
  const auto chances = read_array<uint8_t>(arrays, "chances", "|u1");
  require(ids.size() == contexts.size() * kWidth && chances.size() == ids.size(), kSizesDisagree);
  require(contexts.empty() || stand_ins_.size() == vocab_size, kSizesDisagree);
  rows_.reserve(contexts.size());
  for (size_t row = 0; row < contexts.size(); ++row) {
    Proposals proposals;
    for (size_t rank = 0; rank < kWidth; ++rank) {
      const size_t index = row * kWidth + rank;
      proposals[rank] = as_proposal(ids[index], static_cast<float>(chances[index]) / kCertain);
    }
    rows_.emplace_back(contexts[row], proposals);
  }
  std::sort(rows_.begin(), rows_.end());

  const Ids common_ids = read_drafter_ids(arrays, "common_ids", vocab_size);
  const auto common_chances = read_array<float>(arrays, "common_chances", "<f4");
  require(common_ids.size() == common_chances.size(), kSizesDisagree);
  for (size_t rank = 0; rank < std::min(kWidth, common_ids.size()); ++rank) {
    common_[rank] = as_proposal(common_ids[rank], common_chances[rank]);
  }
}

const Proposals* NgramTable::find(uint64_t key) const {
  const auto row = std::partition_point(rows_.begin(), rows_.end(),
                                        [key](const auto& other) { return other.first < key; });
  return row != rows_.end() && row->first == key ? &row->second : nullptr;
}

}  // namespace ane_llama
