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

// An integer that orders as the value does. Integers are scanned in vectors on every CPU, and fp16
// is not.
template <class T>
Bits<T> rank_of(const T& value) {
  Bits<T> bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return static_cast<Bits<T>>(bits ^ (bits < 0 ? std::numeric_limits<Bits<T>>::max() : 0));
}

struct Best {
  std::array<int32_t, kWidth> ranks;
  Top top;

  template <class T>
  void scan(const T* values, size_t count, size_t first_id) {
    constexpr size_t kRun = 128;
    for (size_t start = 0; start < count; start += kRun) {
      if (start + kRun <= count) {
        Bits<T> peak = std::numeric_limits<Bits<T>>::min();
        for (size_t i = 0; i < kRun; ++i) peak = std::max(peak, rank_of(values[start + i]));
        if (peak <= ranks.back()) continue;
      }
      for (size_t i = start; i < std::min(start + kRun, count); ++i) {
        if (rank_of(values[i]) > ranks.back()) insert(rank_of(values[i]), values[i], first_id + i);
      }
    }
  }

  void insert(int32_t rank, float logit, size_t id) {
    size_t place = kWidth - 1;
    for (; place > 0 && ranks[place - 1] < rank; --place) {
      ranks[place] = ranks[place - 1];
      top.ids[place] = top.ids[place - 1];
      top.logits[place] = top.logits[place - 1];
    }
    ranks[place] = rank;
    top.ids[place] = static_cast<int32_t>(id);
    top.logits[place] = logit;
  }
};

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

WIDE_VECTORS Top top_logits(const Signature& signature, const Tensors& outputs, size_t row) {
  Best best{};
  best.ranks.fill(std::numeric_limits<int32_t>::min());
  best.top.logits.fill(-std::numeric_limits<float>::infinity());
  for_each_part(signature, outputs, row,
                [&best](const auto* values, size_t count, size_t first_id) {
                  best.scan(values, count, first_id);
                });
  return best.top;
}

}  // namespace ane_llama
