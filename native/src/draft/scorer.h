// The small network that turns the drafter's evidence into chances.
// ane_llama/pte/draft_scorer.py is the reference, and names the features.
#pragma once

#include <array>

#include "file/tables.h"

namespace ane_llama {

constexpr size_t kTokenSources = 23;  // those that match the last few tokens
constexpr size_t kPlaceSources = 3;
constexpr size_t kCopySources = 2;
constexpr size_t kSources = kTokenSources + kPlaceSources + kCopySources;

// The features after one for each source.
enum CandidateFeature : uint8_t {
  kLogitUnderRoot = kSources,
  kLogitFurtherDown,
  kInterest,
  kRepeatsLast,
  kRepeatsSecondLast,
  kRepeatsEarlier,
  kCandidateFeatures,
};
enum NodeFeature : uint8_t { kHitRate = kSources, kIsRoot, kDepth, kNodeFeatures };

// The hidden layer, or one feature's weights into it.
struct Units {
  static constexpr size_t kCount = 16;
  std::array<float, kCount> values{};

  void add(const Units& weights, float feature) {
#pragma omp simd
    for (size_t unit = 0; unit < kCount; ++unit) values[unit] += weights.values[unit] * feature;
  }
};

struct Scorer {
  explicit Scorer(const Arrays& arrays);

  // `own` is a candidate's part, or `unknown`.
  float score(const Units& own, const Units& of_node) const {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t unit = 0; unit < Units::kCount; ++unit) {
      const float hidden = own.values[unit] + of_node.values[unit];
      sum += (hidden > 0 ? hidden : 0) * output.values[unit];
    }
    return sum;
  }

  std::array<Units, kCandidateFeatures> candidate;
  std::array<Units, kNodeFeatures> node;
  Units bias, unknown, output;
};

}  // namespace ane_llama
