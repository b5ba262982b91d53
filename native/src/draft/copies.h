// Where in the text a reply may be copying from, even across small edits.
// ane_llama/runtime/draft_copies.py is the reference.
#pragma once

#include "draft/ngram_table.h"

namespace ane_llama {

constexpr size_t kLookBack = 4096;  // tokens that are always kept
constexpr size_t kMostCopiedTokens = kLookBack + 1024;

// For each place of the text and for its end: how well what precedes it aligns with a context.
using Alignment = std::array<uint8_t, kMostCopiedTokens + 1>;

class Copies {
 public:
  Copies() { text_.reserve(kMostCopiedTokens); }
  void reset();
  // Adds a token to the text.
  void add(int32_t token);
  // Aligns with it first.
  void follow(int32_t token);
  // `following` may be `scores`.
  void after(const Alignment& scores, int32_t token, Alignment& following);
  // The token at the best place, and those at the next best.
  std::array<Proposals, 2> propose(const Alignment& scores) const;

  // After the text itself.
  const Alignment& scores() const { return scores_; }
  // Of the best aligned place.
  float hit_rate() const { return hit_rate_; }

 private:
  static constexpr size_t kMostSkipped = 2;

  Ids text_;
  Alignment scores_{};
  std::array<uint8_t, kMostSkipped + kMostCopiedTokens + 1> moved_{};
  float hit_rate_ = 0;
};

}  // namespace ane_llama
