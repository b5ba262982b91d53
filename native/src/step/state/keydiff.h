// Eviction by KeyDiff: each head drops the keys that are most like its mean key. Slots stay in the
// order of the text. docs/runner-contract.md has the rule.
#pragma once

#include "step/state/policy.h"

namespace ane_llama {

class KeyDiff : public Policy {
 public:
  KeyDiff(const CacheGroup& group, size_t sink_count, size_t head_dim);

  size_t capacity() const override { return size - 1; }
  // It hides nothing: a key is evicted before it is that far.
  size_t window() const override { return span_; }
  size_t sure_window() const override { return (size - n_sinks) / 4; }
  size_t evicted(size_t length) const override;
  size_t sink_shift(size_t length) const override;
  size_t room(size_t length) const override { return size + evicted(length) - length; }
  size_t make_way(Store& /*store*/, UndoLog& /*log*/, size_t position) override {
    return position - evicted(position);
  }
  void after_commit(Store& store, UndoLog& log, size_t length) override;
  void bring_back(Store& store, UndoLog& log, size_t count) override;

 private:
  template <class T>
  void score(const T* keys, const double* offset);
  void rank(const int32_t* positions, size_t oldest);

  const CacheGroup& group_;
  size_t span_, batch_;
  // Room to work in, so that a step need not allocate.
  std::vector<size_t> order_;
  std::vector<double> scores_, sum_, no_offset_;
};

}  // namespace ane_llama
