// Per-layer embeddings, which the host looks up for each step. Nothing outlives the step.
#pragma once

#include "step/state/state.h"
#include "step/values.h"

namespace ane_llama {

// Its states, in order, are the table's layers.
class Lookup : public GroupState {
 public:
  Lookup(const Signature& signature, const CacheGroup& group);

  void reset() override {}
  void prepare(const StepRows& step, Tensors& inputs) override;
  void commit(const Tensors& /*outputs*/, const Ids& /*path*/) override {}
  std::any snapshot() const override { return {}; }
  void restore(const std::any& /*snapshot*/) override {}
  void write(const std::any& /*snapshot*/, ArrayWriter& /*arrays*/) const override {}
  std::any read(const Arrays& /*arrays*/, size_t /*length*/,
                const Eviction& /*eviction*/) const override {
    return {};
  }
  bool can_rewind(size_t /*length*/) const override { return true; }

 private:
  const EmbeddingTable& table_;
  const CacheGroup& group_;
  const TensorSpec& input_;  // of the first layer
  size_t layer_bytes_;
  Buffer rows_;
};

}  // namespace ane_llama
