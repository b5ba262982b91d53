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
Bits<T> best_rank(const T* values, size_t count) {
  Bits<T> best = kLowest<T>;
  for (size_t i = 0; i < count; ++i) best = std::max(best, rank_of(values[i]));
  return best;
}

size_t end_of_run(size_t id) { return (id / kRunLength + 1) * kRunLength; }

// Each run competes with its best value, under its first id.
template <class T>
void rank_runs(const T* values, size_t to_next_row, const LogitSpan& span, Leaders& runs) {
  constexpr size_t kLine = 64 / sizeof(T);
  for (size_t start = span.start; start < span.end; start = end_of_run(start)) {
    const T* run = values + (start - span.start);
    const size_t count = std::min(end_of_run(start), span.end) - start;
    for (size_t i = 0; i < count; i += kLine) __builtin_prefetch(run + to_next_row + i, 0, 2);
    __builtin_prefetch(run + to_next_row + count - 1, 0, 2);
    // A loop of a fixed length is unrolled.
    const int32_t rank = count == kRunLength ? best_rank(run, kRunLength) : best_rank(run, count);
    if (runs.takes(rank)) runs.insert(rank, start);
  }
}

LogitSpan whole_part(const Signature& signature, size_t part) {
  const size_t start = signature.logit_starts[part];
  return {part, start, start + signature.head().outputs[signature.logit_parts[part]].shape.back()};
}

size_t part_of(const Signature& signature, size_t id) {
  const std::vector<size_t>& starts = signature.logit_starts;
  return std::upper_bound(starts.begin(), starts.end(), id) - starts.begin() - 1;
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

constexpr int32_t kNone = kLowest<float>;

Leaders best_runs(const Signature& signature, const Tensors& outputs, size_t row, size_t next_row,
                  const std::vector<LogitSpan>& spans) {
  Leaders runs(kNone);
  for (const LogitSpan& span : spans) {
    const LogitSpan whole = whole_part(signature, span.part);
    const size_t to_next_row = (next_row - row) * (whole.end - whole.start);
    at_id(signature, outputs, row, span.part, span.start,
          [&](const auto* values) { rank_runs(values, to_next_row, span, runs); });
  }
  return runs;
}

// The best ids all lie in the best runs, and none ranks under the last run's best.
Leaders best_ids(const Signature& signature, const Tensors& outputs, size_t row,
                 const Leaders& runs) {
  Leaders by_id(kNone);  // since lower ids win ties
  size_t found = 0;
  for (; found < kWidth && runs.ranks[found] != kNone; ++found) {
    by_id.insert(-runs.places[found], runs.places[found]);
  }
  Leaders ids(found == kWidth ? runs.ranks.back() - 1 : kNone);
  for (size_t index = 0; index < found; ++index) {
    const size_t start = by_id.places[index];
    const size_t part = part_of(signature, start);
    const size_t end = std::min(end_of_run(start), whole_part(signature, part).end);
    at_id(signature, outputs, row, part, start, [&](const auto* values) {
      for (size_t id = start; id < end; ++id) {
        const int32_t rank = rank_of(values[id - start]);
        if (ids.takes(rank)) ids.insert(rank, id);
      }
    });
  }
  return ids;
}

}  // namespace

std::vector<LogitSpan> whole_parts(const Signature& signature) {
  std::vector<LogitSpan> spans(signature.logit_parts.size());
  for (size_t part = 0; part < spans.size(); ++part) spans[part] = whole_part(signature, part);
  return spans;
}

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
  const size_t part = part_of(signature, id);
  float logit = 0;
  at_id(signature, outputs, row, part, id, [&logit](const auto* value) { logit = *value; });
  return logit;
}

WIDE_VECTORS Top top_logits(const Signature& signature, const Tensors& outputs, size_t row,
                            size_t next_row, const std::vector<LogitSpan>& spans) {
  const Leaders runs = best_runs(signature, outputs, row, next_row, spans);
  const Leaders leaders = best_ids(signature, outputs, row, runs);
  Top top{leaders.places};
  for (size_t rank = 0; rank < kWidth; ++rank) {
    top.logits[rank] = leaders.ranks[rank] == kNone
                           ? -std::numeric_limits<float>::infinity()
                           : logit_of(signature, outputs, row, top.ids[rank]);
  }
  return top;
}

}  // namespace ane_llama
