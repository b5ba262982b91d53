#include "step/sampler.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "step/values.h"

namespace ane_llama {
namespace {

constexpr double kGreedyBelow = 1e-6;

// exp(x) for x <= 0, to within two units in the last place. Unlike std::exp it compiles to vectors.
inline float exp_of(float x) {
  constexpr float kUnderflow = -87;  // below this the result is 0
  constexpr float kLog2OfE = 1.44269504F;
  // ln 2 in two parts, of which the first multiplies exactly.
  constexpr float kLn2High = 0.693359375F;
  constexpr float kLn2Low = -2.12194440e-4F;
  constexpr int32_t kExponentBias = 127;
  constexpr int32_t kExponentUnit = 1 << 23;

  // exp(x) = 2^power * exp(rest)
  const float clamped = x < kUnderflow ? kUnderflow : x;
  const auto power = static_cast<int32_t>(clamped * kLog2OfE - 0.5F);
  const auto whole = static_cast<float>(power);
  const float rest = clamped - whole * kLn2High - whole * kLn2Low;
  // In pairs of terms, which do not wait for each other.
  const float square = rest * rest;
  const float second = 0.5F + rest * (1.0F / 6);
  const float fourth = 1.0F / 24 + rest * (1.0F / 120);
  const float sixth = 1.0F / 720 + rest * (1.0F / 5040);
  const float taylor_series =
      1 + (rest + square * second + square * square * (fourth + square * sixth));
  const int32_t bits = x < kUnderflow ? 0 : (power + kExponentBias) * kExponentUnit;
  float scale = 0;
  std::memcpy(&scale, &bits, sizeof(scale));
  return taylor_series * scale;
}

WIDE_VECTORS float largest(const float* values, size_t size) {
  float peak = values[0];
#pragma omp simd reduction(max : peak)
  for (size_t id = 0; id < size; ++id) peak = values[id] > peak ? values[id] : peak;
  return peak;
}

// Turns logits into weights, and returns their sum.
WIDE_VECTORS double exponentiate(float* values, size_t size, float peak, float temperature) {
#pragma omp simd
  for (size_t id = 0; id < size; ++id) values[id] = exp_of((values[id] - peak) / temperature);
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t id = 0; id < size; ++id) total += values[id];
  return total;
}

// Most runs have none, which vectors find out quickly.
WIDE_VECTORS void add_heavier(const float* weights, size_t size, float least, Ids& ids) {
  constexpr size_t kRun = 64;
  for (size_t start = 0; start < size; start += kRun) {
    if (start + kRun <= size) {
      int32_t heavier = 0;
      for (size_t i = 0; i < kRun; ++i) heavier += weights[start + i] > least ? 1 : 0;
      if (heavier == 0) continue;
    }
    for (size_t id = start; id < std::min(start + kRun, size); ++id) {
      if (weights[id] > least) ids.push_back(static_cast<int32_t>(id));
    }
  }
}

}  // namespace

Sampler::Sampler(const ane_llama_params& params, const GenerationDefaults& model, size_t vocab_size,
                 const Ids& prompt)
    : params_(params),
      vocab_size_(vocab_size),
      rules_(model, params.repetition_penalty, vocab_size, prompt),
      random_(params.use_seed ? params.seed : std::random_device()()) {
  kept_.reserve(vocab_size);
  ranked_.reserve(vocab_size);
}

int32_t Sampler::sample(float* logits, Constraint* constraint) {
  rules_.apply(logits);
  if (constraint != nullptr) constraint->apply(logits);
  const int32_t token = choose(logits);
  if (constraint != nullptr) constraint->accept(token);
  rules_.accept(token);
  return token;
}

int32_t Sampler::choose(float* logits) {
  const float peak = largest(logits, vocab_size_);
  if (params_.temperature < kGreedyBelow || std::isinf(peak)) {
    return static_cast<int32_t>(std::find(logits, logits + vocab_size_, peak) - logits);
  }
  const auto temperature = static_cast<float>(params_.temperature);
  const double total = exponentiate(logits, vocab_size_, peak, temperature);
  const float* weights = logits;
  keep_candidates(weights, total);
  if (params_.top_k > 0 || params_.top_p < 1) keep_top_k_and_p(weights, static_cast<float>(total));
  keep_min_p(weights);
  return pick(weights);
}

void Sampler::keep_candidates(const float* weights, double total) {
  // Tokens this light add up to less than top_p discards, so only the others need sorting.
  const double discarded = params_.top_k > 0 ? 0 : (1 - params_.top_p) * total;
  const auto negligible = static_cast<float>(discarded / 2 / static_cast<double>(vocab_size_));
  kept_.clear();
  add_heavier(weights, vocab_size_, negligible, kept_);
}

void Sampler::rank(const float* weights, float total) {
  ranked_.clear();
  for (const int32_t id : kept_) ranked_.push_back(weights[id]);
  const int32_t top_k = params_.top_k;
  if (top_k > 0 && static_cast<size_t>(top_k) < ranked_.size()) {
    std::nth_element(ranked_.begin(), ranked_.begin() + top_k, ranked_.end(), std::greater<>());
    ranked_.resize(top_k);
  }
  std::sort(ranked_.begin(), ranked_.end(), std::greater<>());

  double wanted = static_cast<float>(params_.top_p) * total;
  if (top_k > 0) wanted = params_.top_p * std::accumulate(ranked_.begin(), ranked_.end(), 0.0);
  double mass = ranked_.front();
  size_t count = 1;
  for (; count < ranked_.size() && mass < wanted; ++count) mass += ranked_[count];
  ranked_.resize(count);
}

void Sampler::keep_top_k_and_p(const float* weights, float total) {
  rank(weights, total);
  const float lightest = ranked_.back();
  // Ties are common in fp16. The lowest ids are kept.
  auto ties_left = std::count(ranked_.begin(), ranked_.end(), lightest);
  size_t count = 0;
  for (const int32_t id : kept_) {
    const bool is_kept_tie = weights[id] == lightest && ties_left > 0;
    if (is_kept_tie) --ties_left;
    if (is_kept_tie || weights[id] > lightest) kept_[count++] = id;
  }
  kept_.resize(count);
}

void Sampler::keep_min_p(const float* weights) {
  const auto least = static_cast<float>(params_.min_p);  // the heaviest weight is 1
  const auto too_light = [weights, least](int32_t id) { return weights[id] < least; };
  kept_.erase(std::remove_if(kept_.begin(), kept_.end(), too_light), kept_.end());
}

int32_t Sampler::pick(const float* weights) {
  double total = 0;
  for (const int32_t id : kept_) total += weights[id];
  const double point = random_.next() * total;
  double mass = 0;
  for (const int32_t id : kept_) {
    mass += weights[id];
    if (mass > point) return id;
  }
  return kept_.back();
}

}  // namespace ane_llama
