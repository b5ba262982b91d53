#include "params.h"

#include <algorithm>

#include "text/unicode.h"

namespace ane_llama {
namespace {

// For a value that neither the caller nor the model states.
constexpr double kTemperature = 0.6;
constexpr double kTopP = 0.9;
constexpr int32_t kUsualSinks = 4;
constexpr int32_t kSlotsPerSink = 4;  // at least, in a small cache

void expect_option(bool sound, const std::string& name, const std::string& need) {
  if (!sound) throw Error(ANE_LLAMA_BAD_ARGUMENT, name + " must be " + need + ".");
}

template <class T>
bool is_stated(T value) {
  return value != ANE_LLAMA_MODEL_DEFAULT;
}

template <class T>
T first_stated(T callers, std::optional<T> models, T ours) {
  return is_stated(callers) ? callers : models.value_or(ours);
}

// NaN fails every comparison, so it is refused too.
void check_sampling(const ane_llama_params& params) {
  if (is_stated(params.temperature)) {
    expect_option(params.temperature >= 0 && params.temperature < kTemperatureLimit, "temperature",
                  "0 (greedy) or more");
  }
  if (is_stated(params.top_p)) {
    expect_option(params.top_p > 0 && params.top_p <= 1, "top_p",
                  "over 0 and at most 1 (no limit)");
  }
  if (is_stated(params.top_k)) expect_option(params.top_k >= 0, "top_k", "0 (no limit) or more");
  if (is_stated(params.min_p)) {
    expect_option(params.min_p >= 0 && params.min_p <= 1, "min_p", "from 0 (no limit) to 1");
  }
  const double penalty = params.repetition_penalty;
  if (is_stated(penalty)) {
    expect_option(penalty >= kLeastPenalty && penalty <= kLargestPenalty, "repetition_penalty",
                  "from 0.001 to 1000, where 1 is none");
  }
}

void check_limits(const ane_llama_params& params, int32_t cache_size) {
  expect_option(params.n_steps >= 0, "n_steps", "0 (no limit) or more");
  expect_option(params.max_seq_length >= 0, "max_seq_length", "0 (the file's) or more");
  expect_option(params.n_sinks >= kDefaultSinks && params.n_sinks < cache_size, "n_sinks",
                "below the cache_size of " + std::to_string(cache_size) + ", or -1");
  const bool is_known =
      params.eviction == ANE_LLAMA_EVICT_SINKS || params.eviction == ANE_LLAMA_EVICT_KEYDIFF;
  expect_option(is_known, "eviction", "ANE_LLAMA_EVICT_SINKS or ANE_LLAMA_EVICT_KEYDIFF");
}

void check_stops(const ane_llama_params& params) {
  for (size_t index = 0; index < params.stop_count; ++index) {
    const char* stop = params.stop == nullptr ? nullptr : params.stop[index];
    const bool is_text = stop != nullptr && *stop != '\0' && is_utf8(stop);
    expect_option(is_text, "stop", "a UTF-8 text that is not empty");
  }
}

}  // namespace

ane_llama_params resolved(ane_llama_params params, const Signature& signature) {
  const auto cache_size = static_cast<int32_t>(signature.cache_size);
  check_sampling(params);
  check_limits(params, cache_size);
  check_stops(params);

  const GenerationDefaults& own = signature.generation;
  params.temperature = first_stated(params.temperature, own.temperature, kTemperature);
  params.top_p = first_stated(params.top_p, own.top_p, kTopP);
  params.top_k = first_stated(params.top_k, own.top_k, 0);
  params.min_p = first_stated(params.min_p, own.min_p, 0.0);
  params.repetition_penalty = first_stated(params.repetition_penalty, own.repetition_penalty, 1.0);
  if (params.n_sinks == kDefaultSinks) {
    params.n_sinks = std::min(kUsualSinks, cache_size / kSlotsPerSink);
  }
  return params;
}

std::vector<std::string> stop_texts(const ane_llama_params& params, const Signature& signature,
                                    bool is_bound) {
  std::vector<std::string> texts(params.stop, params.stop + params.stop_count);
  const std::vector<std::string>& own = signature.generation.stop_texts;
  if (!is_bound) texts.insert(texts.end(), own.begin(), own.end());
  return texts;
}

}  // namespace ane_llama
