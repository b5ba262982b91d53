// What an eviction policy decides. It holds no state: all follows from the length of the text.
#pragma once

#include <algorithm>

#include "step/state/state.h"
#include "step/state/store.h"

namespace ane_llama {

class Policy {
 public:
  Policy(const CacheGroup& group, size_t sink_count)
      : size(usable_slots(group)), n_sinks(sink_count), reach(reach_of(group)) {}
  virtual ~Policy() = default;

  // Slots beyond the group's window stay masked.
  static size_t usable_slots(const CacheGroup& group) {
    if (group.window == 0) return group.slots;
    return std::clamp<size_t>(group.window - 1, 1, group.slots);
  }

  // The longest text of which nothing is evicted.
  virtual size_t capacity() const = 0;
  // From how far a token may see a key that is not a sink.
  virtual size_t window() const = 0;
  // How many of the latest tokens are certain to be held.
  virtual size_t sure_window() const = 0;
  // How many tokens are no longer held. The rest fill the first slots.
  virtual size_t evicted(size_t length) const = 0;
  // How far the sinks' keys are rotated forward, to stay within reach.
  virtual size_t sink_shift(size_t length) const = 0;
  // How many positions a step may span.
  virtual size_t room(size_t length) const = 0;
  // The slot for the token at `position`. What that held goes to the log.
  virtual size_t make_way(Store& store, UndoLog& log, size_t position) = 0;
  // Evicts ahead of the next step.
  virtual void after_commit(Store& store, UndoLog& log, size_t length) = 0;
  // Undoes the last `count` evictions, over the tokens that came after them.
  virtual void bring_back(Store& store, UndoLog& log, size_t count) = 0;

  const size_t size, n_sinks;
  const size_t reach;  // in training, a token saw at most this many, itself included; 0 if unknown

 private:
  static size_t reach_of(const CacheGroup& group) {
    const auto [shorter, longer] = std::minmax(group.window, group.trained_length);
    return shorter == 0 ? longer : shorter;
  }
};

}  // namespace ane_llama
