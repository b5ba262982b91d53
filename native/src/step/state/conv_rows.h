// A short convolution's state: the input rows of the last few tokens.
#pragma once

#include "step/state/state.h"
#include "step/values.h"

namespace ane_llama {

// Each layer holds `slots` rows, the oldest first. They are zero before the text begins.
class ConvRows : public GroupState {
 public:
  ConvRows(const Signature& signature, const CacheGroup& group);

  void reset() override;
  void prepare(const StepRows& step, Tensors& inputs) override;
  void commit(const Tensors& outputs, const Ids& path) override;
  std::any snapshot() const override { return held_; }
  void restore(const std::any& snapshot) override {
    held_ = std::any_cast<const Buffer&>(snapshot);
  }
  void write(const std::any& snapshot, ArrayWriter& arrays) const override;
  std::any read(const Arrays& arrays, size_t length, const Eviction& eviction) const override;

 private:
  Shape saved_shape() const { return {group_.states.size(), 1, group_.slots, input_.shape.back()}; }
  char* row_at(size_t layer, size_t slot) const {
    return held_.data() + (layer * group_.slots + slot) * row_bytes_;
  }
  template <class T>
  void fill_taps(const StepRows& step, T* taps) const;

  const Method& body_;
  const CacheGroup& group_;
  const TensorSpec& input_;  // of the first layer
  size_t row_bytes_;
  Buffer held_, taps_;
};

}  // namespace ane_llama
