#include "step/logits.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "step/values.h"

namespace ane_llama {
namespace {

template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, int16_t, int32_t>;

template <class T>
constexpr Bits<T> kLowest = std::numeric_limits<Bits<T>>::min();

// An integer that orders as the value does. Integers are scanned in vectors on every CPU, and fp16
// is not.
template <class T>
Bits<T> rank_of(const T& value) {
  Bits<T> bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return static_cast<Bits<T>>(bits ^ (bits < 0 ? std::numeric_limits<Bits<T>>::max() : 0));
}

template <class T>
void scan(const T* values, size_t count, size_t first_id, Leaders& leaders) {
  constexpr size_t kRun = 64;
  for (size_t start = 0; start < count; start += kRun) {
    if (start + kRun <= count) {
      // One comparison for each value, and one test for all.
      const auto to_beat = static_cast<Bits<T>>(std::max<int32_t>(leaders.ranks.back(), kLowest<T>));
      Bits<T> any_beats = 0;
      for (size_t i = 0; i < kRun; ++i) any_beats |= rank_of(values[start + i]) > to_beat;
      if (any_beats == 0) continue;
    }
    for (size_t i = start; i < std::min(start + kRun, count); ++i) {
      if (leaders.takes(rank_of(values[i]))) leaders.insert(rank_of(values[i]), first_id + i);
    }
  }
}

// Calls `work` with the address of that id's logit.
template <class Work>
void at_id(const Signature& signature, const Tensors& outputs, size_t row, size_t part, size_t id,
           Work work) {
  const size_t place = signature.logit_parts[part];
  const TensorSpec& spec = signature.head().outputs[place];
  const size_t index = row * spec.shape.back() + id - signature.logit_starts[part];
  typed(spec.half(), outputs[place], [&](const auto* values) { work(values + index); });
}

template <class Work>
void for_each_part(const Signature& signature, const Tensors& outputs, size_t row, Work work) {
  size_t first_id = 0;
  for (const size_t place : signature.logit_parts) {
    const TensorSpec& part = signature.head().outputs[place];
    const size_t width = part.shape.back();
    typed(part.half(), outputs[place],
          [&](const auto* values) { work(values + row * width, width, first_id); });
    first_id += width;
  }
}

float offset_of(const Signature& signature, const Tensors& outputs, size_t row) {
  if (!signature.logit_offset) return 0;
  const size_t place = *signature.logit_offset;
  float offset = 0;
  typed(signature.head().outputs[place].half(), outputs[place],
        [&](const auto* values) { offset = values[row]; });
  return offset;
}

}  // namespace

WIDE_VECTORS void read_logits(const Signature& signature, const Tensors& outputs, size_t row,
                              std::vector<float>& logits) {
  logits.resize(signature.vocab_size);
  float* all = logits.data();
  const float offset = offset_of(signature, outputs, row);
  for_each_part(signature, outputs, row, [=](const auto* values, size_t count, size_t first_id) {
    for (size_t i = 0; i < count; ++i) all[first_id + i] = static_cast<float>(values[i]) + offset;
  });
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t id = 0; id < signature.vocab_size; ++id) sum += all[id];
  if (std::isfinite(sum)) return;
  throw Error(ANE_LLAMA_FAILED,
              "the model's logits are not finite, most likely from an fp16 overflow. "
              "`ane-llama verify` finds the stage and the op.");
}

float logit_of(const Signature& signature, const Tensors& outputs, size_t row, size_t id) {
  const std::vector<size_t>& starts = signature.logit_starts;
  const size_t part = std::upper_bound(starts.begin(), starts.end(), id) - starts.begin() - 1;
  float logit = 0;
  at_id(signature, outputs, row, part, id, [&logit](const auto* value) { logit = *value; });
  return logit;
}

WIDE_VECTORS Top top_logits(const Signature& signature, const Tensors& outputs, size_t row,
                            const std::vector<LogitSpan>& spans) {
  constexpr int32_t kNone = kLowest<float>;
  constexpr size_t kFetchedAhead = 12;  // spans; the CPU cannot foresee where they start
  constexpr size_t kHalfsPerLine = 32;
  Leaders leaders(kNone);
  for (size_t index = 0; index < spans.size(); ++index) {
    const LogitSpan& coming = spans[std::min(index + kFetchedAhead, spans.size() - 1)];
    at_id(signature, outputs, row, coming.part, coming.start, [](const auto* values) {
      for (size_t line = 0; line < 3; ++line) __builtin_prefetch(values + line * kHalfsPerLine);
    });
    const LogitSpan& span = spans[index];
    at_id(signature, outputs, row, span.part, span.start,
          [&](const auto* values) { scan(values, span.end - span.start, span.start, leaders); });
  }
  Top top{leaders.places};
  for (size_t rank = 0; rank < kWidth; ++rank) {
    top.logits[rank] = leaders.ranks[rank] == kNone
                           ? -std::numeric_limits<float>::infinity()
                           : logit_of(signature, outputs, row, top.ids[rank]);
  }
  return top;
}

}  // namespace ane_llama
