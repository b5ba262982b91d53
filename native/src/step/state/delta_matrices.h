// DeltaNet's state: for each head a matrix from keys to values, which every token adds to.
#pragma once

#include "step/state/state.h"
#include "step/values.h"

namespace ane_llama {

// Kept in float32, since in fp16 a slow decay would round to none. An fp16 graph reads a copy.
class DeltaMatrices : public GroupState {
 public:
  DeltaMatrices(const Signature& signature, const CacheGroup& group);

  void reset() override;
  void prepare(const StepRows& step, Tensors& inputs) override;
  void commit(const Tensors& outputs, const Ids& path) override;
  std::any snapshot() const override { return exact_; }
  void restore(const std::any& snapshot) override;
  void write(const std::any& snapshot, ArrayWriter& arrays) const override;
  std::any read(const Arrays& arrays, size_t length, const Eviction& eviction) const override;

 private:
  Shape saved_shape() const { return {group_.states.size(), 1, heads_, key_dim_, value_dim_}; }
  size_t head_values() const { return key_dim_ * value_dim_; }
  size_t layer_values() const { return heads_ * head_values(); }
  size_t all_values() const { return group_.states.size() * layer_values(); }
  float* exact() const { return reinterpret_cast<float*>(exact_.data()); }
  template <class T>
  void commit_head(float* matrix, const T* keys, const T* updates, const T* log_decay,
                   const Ids& path);
  void update_copy();

  const Method& body_;
  const CacheGroup& group_;
  const TensorSpec& input_;  // of the first layer
  size_t rows_;              // of the last step
  size_t heads_, key_dim_, value_dim_;
  Buffer exact_, copy_, ancestors_;
  std::vector<float> keys_, updates_;  // of a path's rows, for one head
};

}  // namespace ane_llama
