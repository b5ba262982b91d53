// The default policy: the first tokens stay as attention sinks, and the other slots are a ring.
#pragma once

#include "step/state/policy.h"

namespace ane_llama {

class Ring : public Policy {
 public:
  using Policy::Policy;

  size_t capacity() const override { return size; }
  size_t window() const override { return size - n_sinks; }
  size_t sure_window() const override { return window(); }
  size_t evicted(size_t length) const override { return length - std::min(length, size); }
  size_t sink_shift(size_t length) const override;
  size_t room(size_t length) const override;
  size_t make_way(Store& store, UndoLog& log, size_t position) override;
  // A ring evicts only to make way.
  void after_commit(Store& /*store*/, UndoLog& /*log*/, size_t /*length*/) override {}
  void bring_back(Store& store, UndoLog& log, size_t count) override;

 private:
  size_t stride() const;
  size_t slot_of(size_t position) const;
};

}  // namespace ane_llama
