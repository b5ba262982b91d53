// Eviction by KeyDiff: each head drops the keys that are most like its mean key.
// docs/runner-contract.md has the rule.
#pragma once

#include "file/signature.h"

namespace ane_llama {

class KeyDiff {
 public:
  explicit KeyDiff(const Signature& signature);

  void set_sinks(size_t n_sinks);
  // These two are for a text of `length` tokens.
  size_t dropped(size_t length) const;
  size_t sink_shift(size_t length) const;
  // Frees a batch of slots at the end of a full cache, which is each layer's K heads and then its V
  // heads.
  void thin(char* cache, size_t length);

 private:
  template <class T>
  void score(const T* keys);
  template <class T>
  void compact(T* slots, size_t width) const;

  const Signature& signature_;
  size_t n_sinks_ = 0, batch_ = 1, reach_;
  std::vector<size_t> origins_;  // the position in each slot of each K head
  std::vector<size_t> order_;
  std::vector<double> scores_, mean_;
};

}  // namespace ane_llama
