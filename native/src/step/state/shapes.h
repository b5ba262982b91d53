// A group's layers share one block of memory, so the signature must give them all one shape.
#pragma once

#include <functional>
#include <map>

#include "file/signature.h"

namespace ane_llama {

constexpr const char* kGroupMisfit = "the tensors of a cache group do not fit together";

// What a kind of state takes and gives.
struct GroupShapes {
  std::vector<Shape> held, added;  // each state's inputs and outputs, in order
  std::map<Role, Shape> shared;    // the other inputs that it can fill
  Role held_role = Role::kState;
};

// Of the group's first state. It gives the sizes that all must have.
const TensorSpec& first_input(const Method& body, const CacheGroup& group, size_t rank);
void check_shapes(const Signature& signature, const CacheGroup& group,
                  const std::function<GroupShapes(size_t rows)>& shapes_for);
// Points the group's inputs of that role at the values.
void lend(const Method& body, const CacheGroup& group, Role role, void* values,
          std::vector<void*>& inputs);

}  // namespace ane_llama
