#include "draft/scorer.h"

#include <cstring>

namespace ane_llama {
namespace {

template <class Weights>
Weights read_weights(const Arrays& arrays, std::string_view name) {
  const Bytes stored = arrays.bytes(name, Dtypes::of<float>());
  require(stored.size == sizeof(Weights), "its drafter's sizes disagree");
  Weights weights;
  std::memcpy(static_cast<void*>(&weights), stored.data.get(), stored.size);
  return weights;
}

}  // namespace

Scorer::Scorer(const Arrays& arrays)
    : candidate(read_weights<decltype(candidate)>(arrays, "scorer_candidate")),
      node(read_weights<decltype(node)>(arrays, "scorer_node")),
      bias(read_weights<Units>(arrays, "scorer_bias")),
      unknown(read_weights<Units>(arrays, "scorer_unknown")),
      output(read_weights<Units>(arrays, "scorer_output")) {}

}  // namespace ane_llama
