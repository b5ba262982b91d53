#include "step/state/delta_matrices.h"

#include <algorithm>
#include <cmath>

#include "step/state/shapes.h"

namespace ane_llama {
namespace {

// Smaller factors change nothing, and their products would be subnormal, which is slow.
constexpr float kLeastLogDecay = -40;

const TensorSpec& checked_delta_input(const Signature& signature, const CacheGroup& group) {
  const TensorSpec& first = first_input(signature.body(), group, 4);
  const size_t heads = first.shape[1];
  const size_t key_dim = first.shape[2];
  const size_t value_dim = first.shape[3];
  check_shapes(signature, group, [&](size_t rows) -> GroupShapes {
    return {{{1, heads, key_dim, value_dim}},
            {{1, heads, rows, key_dim}, {1, heads, rows, value_dim}, {1, heads, 1, rows}},
            {{Role::kAncestors, {1, rows, rows}}}};
  });
  return first;
}

// matrix = decay * matrix + the sum of outer(key, update) over `count` rows.
WIDE_VECTORS void decay_and_add(float* matrix, float decay, const float* keys, const float* updates,
                                size_t count, size_t key_dim, size_t value_dim) {
  for (size_t i = 0; i < key_dim; ++i) {
    float* line = matrix + i * value_dim;
#pragma omp simd
    for (size_t j = 0; j < value_dim; ++j) line[j] *= decay;
    for (size_t row = 0; row < count; ++row) {
      const float key = keys[row * key_dim + i];
      const float* update = updates + row * value_dim;
#pragma omp simd
      for (size_t j = 0; j < value_dim; ++j) line[j] += key * update[j];
    }
  }
}

}  // namespace

DeltaMatrices::DeltaMatrices(const Signature& signature, const CacheGroup& group)
    : body_(signature.body()),
      group_(group),
      input_(checked_delta_input(signature, group)),
      rows_(signature.most_rows),
      heads_(input_.shape[1]),
      key_dim_(input_.shape[2]),
      value_dim_(input_.shape[3]),
      exact_(all_values() * sizeof(float)),
      copy_(input_.half() ? all_values() * sizeof(Half) : 0),
      ancestors_(rows_ * rows_ * sizeof(float)),
      keys_(rows_ * key_dim_),
      updates_(rows_ * value_dim_) {}

void DeltaMatrices::update_copy() {
  if (input_.half()) std::copy_n(exact(), all_values(), reinterpret_cast<Half*>(copy_.data()));
}

void DeltaMatrices::reset() {
  std::fill_n(exact(), all_values(), 0.0F);
  update_copy();
}

void DeltaMatrices::restore(const std::any& snapshot) {
  exact_ = std::any_cast<const Buffer&>(snapshot);
  update_copy();
}

void DeltaMatrices::write(const std::any& snapshot, ArrayWriter& arrays) const {
  char* values = arrays.add("matrices", Dtypes::of<float>(), saved_shape());
  std::any_cast<const Buffer&>(snapshot).copy_to(values);
}

std::any DeltaMatrices::read(const Arrays& arrays, size_t /*length*/,
                             const Eviction& /*eviction*/) const {
  return Buffer(arrays.bytes("matrices", Dtypes::of<float>(), saved_shape()).view());
}

void DeltaMatrices::prepare(const StepRows& step, Tensors& inputs) {
  rows_ = step.rows();
  typed(input_.half(), ancestors_.data(), [&](auto* ancestors) {
    std::fill_n(ancestors, rows_ * rows_, 0.0F);
    for (size_t row = 0; row < rows_; ++row) {
      for (int32_t above = step.parents[row]; above >= 0; above = step.parents[above]) {
        ancestors[row * rows_ + above] = 1.0F;
      }
    }
  });
  lend(body_, group_, Role::kAncestors, ancestors_.data(), inputs);
  char* read = (input_.half() ? copy_ : exact_).data();
  for (size_t layer = 0; layer < group_.states.size(); ++layer) {
    inputs[group_.states[layer].inputs.front()] = read + layer * input_.bytes();
  }
}

template <class T>
void DeltaMatrices::commit_head(float* matrix, const T* keys, const T* updates, const T* log_decay,
                                const Ids& path) {
  float log_left = 0;  // from a row to the path's end
  const auto left = [&log_left] { return std::exp(std::max(log_left, kLeastLogDecay)); };
  for (size_t index = path.size(); index-- > 0;) {
    const size_t row = path[index];
    const float share = left();
    std::transform(keys + row * key_dim_, keys + (row + 1) * key_dim_, &keys_[index * key_dim_],
                   [share](float key) { return key * share; });
    std::copy_n(updates + row * value_dim_, value_dim_, &updates_[index * value_dim_]);
    log_left += static_cast<float>(log_decay[row]);
  }
  decay_and_add(matrix, left(), keys_.data(), updates_.data(), path.size(), key_dim_, value_dim_);
}

void DeltaMatrices::commit(const Tensors& outputs, const Ids& path) {
  for (size_t layer = 0; layer < group_.states.size(); ++layer) {
    const std::vector<size_t>& places = group_.states[layer].outputs;
    typed(input_.half(), outputs[places[0]], [&](auto* keys) {
      const auto* updates = static_cast<decltype(keys)>(outputs[places[1]]);
      const auto* log_decay = static_cast<decltype(keys)>(outputs[places[2]]);
      for (size_t head = 0; head < heads_; ++head) {
        const size_t first_row = head * rows_;
        commit_head(exact() + layer * layer_values() + head * head_values(),
                    keys + first_row * key_dim_, updates + first_row * value_dim_,
                    log_decay + first_row, path);
      }
    });
  }
  update_copy();
}

}  // namespace ane_llama
