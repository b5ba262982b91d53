#include "step/state/conv_rows.h"

#include <algorithm>

#include "step/state/shapes.h"

namespace ane_llama {
namespace {

const TensorSpec& checked_conv_input(const Signature& signature, const CacheGroup& group) {
  const TensorSpec& first = first_input(signature.body(), group, 3);
  const size_t channels = first.shape.back();
  check_shapes(signature, group, [&](size_t rows) -> GroupShapes {
    return {{{1, group.slots, channels}},
            {{1, rows, channels}},
            {{Role::kTaps, {1, group.slots * rows, group.slots + rows}}}};
  });
  return first;
}

}  // namespace

ConvRows::ConvRows(const Signature& signature, const CacheGroup& group)
    : body_(signature.body()),
      group_(group),
      input_(checked_conv_input(signature, group)),
      row_bytes_(input_.shape.back() * input_.value_bytes()),
      held_(group.states.size() * input_.bytes()),
      taps_(group.slots * signature.most_rows * (group.slots + signature.most_rows) *
            sizeof(float)) {}

void ConvRows::reset() { std::memset(held_.data(), 0, group_.states.size() * input_.bytes()); }

// The columns are the slots and then the step's rows.
template <class T>
void ConvRows::fill_taps(const StepRows& step, T* taps) const {
  const size_t slots = group_.slots;
  const size_t rows = step.rows();
  const size_t columns = slots + rows;
  std::fill_n(taps, slots * rows * columns, T(0.0F));
  for (size_t row = 0; row < rows; ++row) {
    size_t column = slots + row;
    for (size_t slot = slots; slot-- > 0;) {
      column = column < slots ? column - 1 : slots + step.parents[column - slots];
      taps[(slot * rows + row) * columns + column] = 1.0F;
    }
  }
}

void ConvRows::write(const std::any& snapshot, ArrayWriter& arrays) const {
  char* values = arrays.add("rows", Dtypes::of_floats(input_.half()), saved_shape());
  std::any_cast<const Buffer&>(snapshot).copy_to(values);
}

std::any ConvRows::read(const Arrays& arrays, size_t /*length*/,
                        const Eviction& /*eviction*/) const {
  return Buffer(arrays.bytes("rows", Dtypes::of_floats(input_.half()), saved_shape()).view());
}

void ConvRows::prepare(const StepRows& step, Tensors& inputs) {
  typed(input_.half(), taps_.data(), [&](auto* taps) { fill_taps(step, taps); });
  lend(body_, group_, Role::kTaps, taps_.data(), inputs);
  for (size_t layer = 0; layer < group_.states.size(); ++layer) {
    inputs[group_.states[layer].inputs.front()] = row_at(layer, 0);
  }
}

void ConvRows::commit(const Tensors& outputs, const Ids& path) {
  const size_t added = std::min(path.size(), group_.slots);
  const size_t kept = group_.slots - added;
  for (size_t layer = 0; layer < group_.states.size(); ++layer) {
    const auto* rows = static_cast<const char*>(outputs[group_.states[layer].outputs.front()]);
    std::memmove(row_at(layer, 0), row_at(layer, added), kept * row_bytes_);
    for (size_t index = 0; index < added; ++index) {
      const size_t row = path[path.size() - added + index];
      std::memcpy(row_at(layer, kept + index), rows + row * row_bytes_, row_bytes_);
    }
  }
}

}  // namespace ane_llama
