// The drafter's part of a file: what the model tends to write after a context, and the scorer.
// ane_llama/pte/ngram_table.py is the reference.
#pragma once

#include "draft/scorer.h"
#include "step/logits.h"

namespace ane_llama {

// A proposal is an id above 8 bits of strength. A strength of 0 proposes nothing.
constexpr uint32_t kStrengthBits = 8;
constexpr uint32_t kFullStrength = (1U << kStrengthBits) - 1;
using Proposals = std::array<uint32_t, kWidth>;

uint32_t as_proposal(int32_t id, float probability);

class NgramTable {
 public:
  NgramTable(const Tables& stored, size_t vocab_size);

  bool empty() const { return contexts_.empty(); }
  // Null for a context that has no row.
  const Proposals* find(uint64_t key) const;
  // The most similar token that has a row.
  int32_t stand_in(uint32_t token) const;
  const Proposals& common() const { return common_; }
  const Scorer& scorer() const { return scorer_; }

 private:
  const Proposals& checked(const Proposals& proposals) const;

  Array<int64_t> contexts_;  // sorted
  Array<Proposals> proposals_;
  Array<int32_t> stand_ins_;
  size_t vocab_size_ = 0;
  Proposals common_{};
  Scorer scorer_;
};

}  // namespace ane_llama
