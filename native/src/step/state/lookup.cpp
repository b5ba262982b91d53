#include "step/state/lookup.h"

#include "step/state/shapes.h"

namespace ane_llama {
namespace {

constexpr int kNibbleOffset = 8;  // makes a 4-bit code unsigned

const TensorSpec& checked_lookup_input(const Signature& signature, const CacheGroup& group) {
  const EmbeddingTable& table = signature.table;
  require(table.rows.size != 0 && table.layers == group.states.size(), kGroupMisfit);
  check_shapes(signature, group, [&](size_t rows) -> GroupShapes {
    return {{{1, rows, table.width}}, {}, {}, Role::kLayerInput};
  });
  return first_input(signature.body(), group, 3);
}

// A row may lie at any address.
template <class T>
float number_in(const uint8_t* bytes, size_t index) {
  T value;
  std::memcpy(static_cast<void*>(&value), bytes + index * sizeof(T), sizeof(T));
  return static_cast<float>(value);
}

float code_in(const uint8_t* row, size_t index, size_t bits) {
  if (bits == 8) return number_in<int8_t>(row, index);
  const unsigned pair = row[index / 2];
  return static_cast<float>(index % 2 == 0 ? pair & 15U : pair >> 4U) - kNibbleOffset;
}

template <class T>
void unpack_row(const EmbeddingTable& table, const uint8_t* row, T* values) {
  if (table.groups == 0) {
    for (size_t i = 0; i < table.width; ++i) {
      values[i] = table.bits == 16 ? number_in<Half>(row, i) : number_in<float>(row, i);
    }
    return;
  }
  const size_t group_size = table.width / table.groups;
  for (size_t group = 0; group < table.groups; ++group) {
    const float scale = number_in<Half>(row + table.value_bytes(), group);
    for (size_t i = group * group_size; i < (group + 1) * group_size; ++i) {
      values[i] = code_in(row, i, table.bits) * scale;
    }
  }
}

}  // namespace

Lookup::Lookup(const Signature& signature, const CacheGroup& group)
    : table_(signature.table),
      group_(group),
      input_(checked_lookup_input(signature, group)),
      layer_bytes_(signature.most_rows * table_.width * input_.value_bytes()),
      rows_(group.states.size() * layer_bytes_) {}

void Lookup::prepare(const StepRows& step, Tensors& inputs) {
  for (size_t layer = 0; layer < table_.layers; ++layer) {
    char* own = rows_.data() + layer * layer_bytes_;
    typed(input_.half(), own, [&](auto* values) {
      for (size_t row = 0; row < step.rows(); ++row) {
        unpack_row(table_, table_.row(step.tokens[row], layer), values + row * table_.width);
      }
    });
    inputs[group_.states[layer].inputs.front()] = own;
  }
}

}  // namespace ane_llama
