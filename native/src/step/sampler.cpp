#include "step/sampler.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "step/values.h"

namespace ane_llama {
namespace {

// MT19937's init_by_array, as a seed sequence. It is how Python seeds the same generator.
struct ArraySeed {
  using result_type = uint32_t;
  uint64_t seed;

  void generate(uint32_t* state, const uint32_t* end) const {
    const auto size = static_cast<uint32_t>(end - state);
    const std::array<uint32_t, 2> key = {static_cast<uint32_t>(seed),
                                         static_cast<uint32_t>(seed >> 32U)};
    const auto mixed = [state](uint32_t i) { return state[i - 1] ^ (state[i - 1] >> 30U); };
    state[0] = 19650218;
    for (uint32_t i = 1; i < size; ++i) state[i] = 1812433253U * mixed(i) + i;
    for (uint32_t step = 0, i = 1; step < 2 * size - 1; ++step) {
      const uint32_t word = key[1] == 0 ? 0 : step % 2;
      state[i] = step < size ? (state[i] ^ (mixed(i) * 1664525U)) + key[word] + word
                             : (state[i] ^ (mixed(i) * 1566083941U)) - i;
      if (++i < size) continue;
      state[0] = state[size - 1];
      i = 1;
    }
    state[0] = 1U << 31U;
  }
};

std::mt19937 seeded(const ane_llama_params& params) {
  ArraySeed seed{params.use_seed ? params.seed : std::random_device()()};
  return std::mt19937(seed);
}

// exp(x) for x <= 0, to within two units in the last place, and 0 below -87. Unlike std::exp it
// compiles to vectors.
inline float exp_of(float x) {
  const float clamped = x < -87.0F ? -87.0F : x;
  const auto power = static_cast<int32_t>(clamped * 1.44269504F - 0.5F);
  const auto whole = static_cast<float>(power);
  const float rest = clamped - whole * 0.693359375F + whole * 2.12194440e-4F;  // ln 2 in two parts
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * rest + term;
  const int32_t bits = x < -87.0F ? 0 : (power + 127) * (1 << 23);
  float scale = 0;
  std::memcpy(&scale, &bits, sizeof(scale));
  return series * scale;
}

WIDE_VECTORS float largest(const float* values, size_t size) {
  float peak = values[0];
#pragma omp simd reduction(max : peak)
  for (size_t id = 0; id < size; ++id) peak = values[id] > peak ? values[id] : peak;
  return peak;
}

// Turns logits into weights, and returns their sum.
WIDE_VECTORS double exponentiate(float* values, size_t size, float peak, float temperature) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t id = 0; id < size; ++id)
    total += values[id] = exp_of((values[id] - peak) / temperature);
  return total;
}

}  // namespace

Sampler::Sampler(const ane_llama_params& params, size_t vocab_size, const Ids& prompt)
    : params_(params), random_(seeded(params)), is_seen_(vocab_size) {
  seen_.reserve(vocab_size);
  kept_.reserve(vocab_size);
  ranked_.reserve(vocab_size);
  for (const int32_t token : prompt) see(token);
}

void Sampler::see(int32_t token) {
  if (!is_seen_[token]) seen_.push_back(token);
  is_seen_[token] = true;
}

int32_t Sampler::draw(float* logits) {
  const size_t size = is_seen_.size();
  const auto penalty = static_cast<float>(params_.repetition_penalty);
  for (const int32_t id : seen_)
    logits[id] = logits[id] > 0 ? logits[id] / penalty : logits[id] * penalty;
  const float peak = largest(logits, size);
  const bool greedy = params_.temperature < 1e-6 || std::isinf(peak);
  const int32_t token = greedy
                            ? static_cast<int32_t>(std::find(logits, logits + size, peak) - logits)
                            : sample(logits, peak);
  see(token);
  return token;
}

int32_t Sampler::sample(float* weights, float peak) {
  const size_t size = is_seen_.size();
  const double total = exponentiate(weights, size, peak, static_cast<float>(params_.temperature));

  // Tokens this light add up to less than top_p discards, so only the others need sorting.
  const auto least = static_cast<float>(
      params_.top_k > 0 ? 0 : (1 - params_.top_p) * total / 2 / static_cast<double>(size));
  kept_.clear();
  for (size_t id = 0; id < size; ++id) {
    if (weights[id] > least) kept_.push_back(static_cast<int32_t>(id));
  }
  if (params_.top_k > 0 || params_.top_p < 1) keep_likeliest(weights, static_cast<float>(total));
  const auto too_light = [&](int32_t id) {
    return weights[id] < static_cast<float>(params_.min_p);
  };
  kept_.erase(std::remove_if(kept_.begin(), kept_.end(), too_light), kept_.end());

  const double high = static_cast<double>(random_() >> 5U),
               low = static_cast<double>(random_() >> 6U);
  double mass = 0;
  for (const int32_t id : kept_) mass += weights[id];
  const double point = (high * 0x1p26 + low) * 0x1p-53 * mass;
  mass = 0;
  return *std::find_if(kept_.begin(), kept_.end() - 1,
                       [&](int32_t id) { return (mass += weights[id]) > point; });
}

void Sampler::keep_likeliest(const float* weights, float total) {
  ranked_.clear();
  for (const int32_t id : kept_) ranked_.push_back(weights[id]);
  if (params_.top_k > 0 && static_cast<size_t>(params_.top_k) < ranked_.size()) {
    std::nth_element(ranked_.begin(), ranked_.begin() + params_.top_k, ranked_.end(),
                     std::greater<>());
    ranked_.resize(params_.top_k);
  }
  std::sort(ranked_.begin(), ranked_.end(), std::greater<>());
  const double wanted = params_.top_k > 0
                            ? params_.top_p * std::accumulate(ranked_.begin(), ranked_.end(), 0.0)
                            : static_cast<float>(params_.top_p) * total;
  double mass = 0;
  const auto last = std::find_if(ranked_.begin(), ranked_.end() - 1,
                                 [&](float weight) { return (mass += weight) >= wanted; });
  auto ties = std::count(ranked_.begin(), last + 1, *last);  // of which the lowest ids stay
  size_t count = 0;
  for (const int32_t id : kept_) {
    if (weights[id] > *last || (weights[id] == *last && ties-- > 0)) kept_[count++] = id;
  }
  kept_.resize(count);
}

}  // namespace ane_llama
