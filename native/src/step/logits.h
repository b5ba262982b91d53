// Reading a step's logits, which come in parts and in the file's dtype.
#pragma once

#include <array>

#include "step/engine.h"
#include "step/top.h"

namespace ane_llama {

struct Top {
  std::array<int32_t, kWidth> ids{};
  std::array<float, kWidth> logits{};  // the largest first; -inf where the vocabulary is smaller
};

// Ids are searched in runs, which start at multiples of this.
constexpr size_t kRunLength = 64;

// Whole runs, but for where their part of the logits starts or ends.
struct LogitSpan {
  size_t part, start, end;
};

std::vector<LogitSpan> whole_parts(const Signature& signature);

// `outputs` is the head's, in all of these.
void read_logits(const Signature& signature, const Tensors& outputs, size_t row,
                 std::vector<float>& logits);
// Up to a constant: these two lack the row's offset.
float logit_of(const Signature& signature, const Tensors& outputs, size_t row, size_t id);
// Meanwhile it fetches the same ids of `next_row`, since the CPU cannot foresee where spans start.
Top top_logits(const Signature& signature, const Tensors& outputs, size_t row, size_t next_row,
               const std::vector<LogitSpan>& spans);

}  // namespace ane_llama
