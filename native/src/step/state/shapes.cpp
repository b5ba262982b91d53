#include "step/state/shapes.h"

namespace ane_llama {
namespace {

void check_step(const Method& body, const CacheGroup& group, const GroupShapes& shapes) {
  const Dtype dtype = first_input(body, group, shapes.held.front().size()).dtype;
  const auto expect = [&](const TensorSpec& tensor, Role role, const Shape& shape) {
    require(tensor.role == role && tensor.group == group.name, kGroupMisfit);
    require(tensor.shape == shape && tensor.dtype == dtype, kGroupMisfit);
  };

  std::vector<bool> is_held(body.inputs.size());
  for (const State& state : group.states) {
    require(state.inputs.size() == shapes.held.size(), kGroupMisfit);
    require(state.outputs.size() == shapes.added.size(), kGroupMisfit);
    for (size_t index = 0; index < state.inputs.size(); ++index) {
      expect(body.inputs[state.inputs[index]], shapes.held_role, shapes.held[index]);
      is_held[state.inputs[index]] = true;
    }
    for (size_t index = 0; index < state.outputs.size(); ++index) {
      expect(body.outputs[state.outputs[index]], Role::kStateRows, shapes.added[index]);
    }
  }
  for (size_t place = 0; place < body.inputs.size(); ++place) {
    const TensorSpec& input = body.inputs[place];
    if (input.group != group.name || is_held[place]) continue;
    const auto shape = shapes.shared.find(input.role);
    if (shape == shapes.shared.end()) throw unknown_role(input);
    expect(input, input.role, shape->second);
  }
}

}  // namespace

const TensorSpec& first_input(const Method& body, const CacheGroup& group, size_t rank) {
  const std::vector<size_t>& places = group.states.front().inputs;
  require(!places.empty() && body.inputs[places.front()].shape.size() == rank, kGroupMisfit);
  return body.inputs[places.front()];
}

void check_shapes(const Signature& signature, const CacheGroup& group,
                  const std::function<GroupShapes(size_t rows)>& shapes_for) {
  for (const size_t rows : signature.row_counts()) {
    check_step(signature.with_rows(signature.body(), rows), group, shapes_for(rows));
  }
}

void lend(const Method& body, const CacheGroup& group, Role role, void* values,
          std::vector<void*>& inputs) {
  for (size_t place = 0; place < inputs.size(); ++place) {
    const TensorSpec& input = body.inputs[place];
    if (input.role == role && input.group == group.name) inputs[place] = values;
  }
}

}  // namespace ane_llama
