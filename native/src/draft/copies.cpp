#include "draft/copies.h"

#include <algorithm>
#include <cmath>

#include "step/top.h"
#include "step/values.h"

namespace ane_llama {
namespace {

constexpr uint8_t kMatch = 8;
constexpr uint8_t kHighestBeforeMatch = UINT8_MAX - kMatch;
constexpr float kHitWeight = 0.1F;  // of the latest token, in the rate of hits

// `moved` has two zeros before it.
WIDE_VECTORS void align(const int32_t* text, size_t length, int32_t token, const uint8_t* scores,
                        uint8_t* moved, uint8_t* following) {
#pragma omp simd
  for (size_t place = 0; place < length; ++place) {
    const uint8_t here = scores[place];
    const uint8_t next = scores[place + 1];
    const uint8_t matched = (here < kHighestBeforeMatch ? here : kHighestBeforeMatch) + kMatch;
    // The token took the place of the text's, or was put in.
    const uint8_t edited = (here > next ? here : next) / 2;
    moved[place + 1] = text[place] == token ? matched : edited;
  }
  // Or one or two of the text's tokens are left out next.
#pragma omp simd
  for (size_t place = 0; place <= length; ++place) {
    const uint8_t after_one = (moved - 1)[place] / 2;
    const uint8_t after_two = (moved - 2)[place] / 4;
    const uint8_t skipped = after_one > after_two ? after_one : after_two;
    following[place] = moved[place] > skipped ? moved[place] : skipped;
  }
}

// Backwards, so that later places win ties.
WIDE_VECTORS Leaders best_places(const uint8_t* scores, size_t length) {
  constexpr size_t kRun = 64;
  Leaders leaders(0);
  for (size_t end = length; end > 0; end -= std::min(end, kRun)) {
    if (end >= kRun) {
      uint8_t peak = 0;
      for (size_t i = 0; i < kRun; ++i) peak = std::max(peak, (scores + end - kRun)[i]);
      if (!leaders.takes(peak)) continue;
    }
    for (size_t place = end; place-- > end - std::min(end, kRun);) {
      if (leaders.takes(scores[place])) leaders.insert(scores[place], place);
    }
  }
  return leaders;
}

}  // namespace

void Copies::reset() {
  text_.clear();
  scores_.fill(0);
  hit_rate_ = 0;
}

void Copies::add(int32_t token) {
  if (text_.size() == kMostCopiedTokens) {
    text_.erase(text_.begin(), text_.end() - kLookBack);
    std::copy(scores_.end() - kLookBack - 1, scores_.end(), scores_.begin());
  }
  text_.push_back(token);
  scores_[text_.size()] = 0;
}

void Copies::follow(int32_t token) {
  const Leaders best = best_places(scores_.data(), text_.size());
  const bool is_hit = best.ranks[0] > 0 && text_[best.places[0]] == token;
  hit_rate_ += kHitWeight * (static_cast<float>(is_hit) - hit_rate_);
  after(scores_, token, scores_);
  add(token);
}

void Copies::after(const Alignment& scores, int32_t token, Alignment& following) {
  align(text_.data(), text_.size(), token, scores.data(), &moved_[kMostSkipped], following.data());
}

std::array<Proposals, 2> Copies::propose(const Alignment& scores) const {
  const Leaders best = best_places(scores.data(), text_.size());
  std::array<Proposals, 2> proposals{};
  for (size_t rank = 0; rank < kWidth && best.ranks[rank] > 0; ++rank) {
    const auto strength = static_cast<uint32_t>(std::sqrt(best.ranks[rank] * kFullStrength));
    const auto token = static_cast<uint32_t>(text_[best.places[rank]]);
    (rank == 0 ? proposals[0][0] : proposals[1][rank - 1]) = token << kStrengthBits | strength;
  }
  return proposals;
}

}  // namespace ane_llama
