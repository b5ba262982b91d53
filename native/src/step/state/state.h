// What a kind of state is given, and what it must do. ane_llama/runtime/state is the reference.
#pragma once

#include <any>

#include "step/engine.h"

namespace ane_llama {

// The tree of one step, over all of its rows. Padding rows repeat row 0.
struct StepRows {
  size_t start = 0;  // the position of row 0, which is the number of tokens committed
  size_t count = 0;  // the rows that are not padding
  Ids parents;       // -1 for a row that follows the last committed token
  Ids depths;
  Ids tokens;

  size_t rows() const { return tokens.size(); }
};

// The caller's choice for a cache.
struct Eviction {
  size_t n_sinks = 0;
  ane_llama_eviction policy = ANE_LLAMA_EVICT_SINKS;

  bool operator!=(const Eviction& other) const {
    return n_sinks != other.n_sinks || policy != other.policy;
  }
};

// The states of one cache group.
class GroupState {
 public:
  virtual ~GroupState() = default;

  virtual void reset() = 0;
  // Points each of the body's inputs that names the group at its values. It must not allocate.
  virtual void prepare(const StepRows& step, Tensors& inputs) = 0;
  // Takes in these rows of the body's outputs, in order. It must not allocate.
  virtual void commit(const Tensors& outputs, const Ids& path) = 0;
  virtual std::any snapshot() const = 0;
  virtual void restore(const std::any& snapshot) = 0;
  // A snapshot as the arrays of a saved prompt, and back. `length` is how many tokens it has seen.
  virtual void write(const std::any& snapshot, ArrayWriter& arrays) const = 0;
  virtual std::any read(const Arrays& arrays, size_t length, const Eviction& eviction) const = 0;

  // Takes the slots that a flexible network is not given out of the body's shapes.
  virtual void narrow(Method& /*body*/) const {}
  // How many positions the next step may span.
  virtual size_t room() const { return SIZE_MAX; }
  // Whether it can go back to its first `length` tokens. One that says no even when it is
  // empty goes back by waypoints.
  virtual bool can_rewind(size_t /*length*/) const { return false; }
  virtual void rewind(size_t /*length*/) {}
};

}  // namespace ane_llama
