// What a runner needs of the signature. docs/runner-contract.md specifies it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "error.h"

namespace ane_llama {

struct Signature {
  size_t seq_length = 0, cache_size = 0, max_seq_length = 0;
  size_t n_layers = 0, n_kv_heads = 0, head_dim = 0, vocab_size = 0;
  size_t trained_length = 0, sliding_window = 0;  // 0 for none
  bool half = false;
  std::string backend;
  std::vector<size_t> logit_parts;
  Ids stop_ids;
  std::vector<double> frequencies;
  double amplitude = 1;
  std::vector<bool> has_rope;                   // by layer
  std::vector<std::vector<float>> key_offsets;  // by layer; empty for zeros

  static Signature parse(std::string_view json);

  size_t value_bytes() const { return half ? 2 : 4; }
  std::vector<std::vector<size_t>> input_shapes() const;
  std::vector<std::vector<size_t>> output_shapes() const;
};

}  // namespace ane_llama
