// The model's own settings for decoding: the signature's "generation".
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "error.h"
#include "file/json.h"

namespace ane_llama {

// Added to the logit of `token`, when the text ends in the ids `before`.
struct SequenceBias {
  Ids before;
  int32_t token = 0;
  float bias = 0;
};

// Finite, so that a ban can be added to, and something is left if all tokens are banned.
constexpr float kBanned = -1e30F;

// The ranges of a caller's values and of the model's.
constexpr double kTemperatureLimit = 1e30;
constexpr double kLeastPenalty = 1e-3;
constexpr double kLargestPenalty = 1e3;

struct GenerationDefaults {
  // Empty where the model states none.
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int32_t> top_k;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;

  std::vector<std::string> stop_texts;
  Ids suppress_ids;
  Ids begin_suppress_ids;  // for the first new token only
  std::vector<SequenceBias> sequence_biases;

  static GenerationDefaults parse(const Json& stored);
};

}  // namespace ane_llama
