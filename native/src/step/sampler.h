// Choosing the next token from one row of logits. docs/runner-contract.md fixes the rule and the
// random numbers.
#pragma once

#include "step/logit_rules.h"
#include "step/random_numbers.h"

namespace ane_llama {

class Sampler {
 public:
  // `params` is resolved, and `vocab_size` leaves out a head's spare rows.
  Sampler(const ane_llama_params& params, const GenerationDefaults& model, size_t vocab_size,
          const Ids& prompt);
  // It overwrites the logits. The token then counts as part of the text. `constraint` may be null.
  int32_t sample(float* logits, Constraint* constraint);

 private:
  int32_t choose(float* logits);
  void keep_candidates(const float* weights, double total);
  void keep_top_k_and_p(const float* weights, float total);
  // Fills `ranked_` with the weights that top_k and top_p leave, the heaviest first.
  void rank(const float* weights, float total);
  void keep_min_p(const float* weights);
  int32_t pick(const float* weights);

  ane_llama_params params_;
  size_t vocab_size_;
  LogitRules rules_;
  RandomNumbers random_;
  Ids kept_;  // in rising order
  std::vector<float> ranked_;
};

}  // namespace ane_llama
