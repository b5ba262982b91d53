// Reading a step's logits, which come in parts and in the file's dtype.
#pragma once

#include <array>

#include "step/engine.h"

namespace ane_llama {

constexpr size_t kWidth = 8;

struct Top {
  std::array<int32_t, kWidth> ids{};
  std::array<float, kWidth> logits{};  // the largest first; -inf where the vocabulary is smaller
};

// `outputs` is the head's, in both.
void read_logits(const Signature& signature, const Tensors& outputs, size_t row,
                 std::vector<float>& logits);
// Up to a constant: these lack the row's offset.
Top top_logits(const Signature& signature, const Tensors& outputs, size_t row);

}  // namespace ane_llama
