// Choosing the next token from one row of logits. docs/runner-contract.md fixes the rule and the
// random numbers.
#pragma once

#include <random>

#include "error.h"

namespace ane_llama {

class Sampler {
 public:
  // `vocab_size` leaves out a head's spare rows.
  Sampler(const ane_llama_params& params, size_t vocab_size, const Ids& prompt);
  // It overwrites the logits. The token then counts as part of the text.
  int32_t draw(float* logits);

 private:
  void see(int32_t token);
  int32_t sample(float* weights, float peak);
  void keep_likeliest(const float* weights, float total);

  ane_llama_params params_;
  std::mt19937 random_;
  std::vector<bool> is_seen_;
  Ids seen_, kept_;
  std::vector<float> ranked_;
};

}  // namespace ane_llama
