// The host's side of a step: padding, positions, masks and the ring cache. docs/runner-contract.md
// has the rules.
#pragma once

#include <optional>

#include "step/engine.h"
#include "step/keydiff.h"
#include "step/values.h"

namespace ane_llama {

// Row i follows row parents[i], and row 0 has the parent -1.
struct Rows {
  Ids tokens, parents;
};

class InputManager {
 public:
  explicit InputManager(const Signature& signature);

  // Becomes as if only the start of `ids` had been fed, and returns that length. The last id is
  // always left to feed.
  size_t reuse(const Ids& ids, size_t n_sinks, bool keydiff = false);
  // How many positions the next step may span.
  size_t room() const;
  size_t sink_shift() const;
  const Tensors& prepare(const Rows& rows);
  // Keeps a path of the prepared rows, from row 0 down.
  void commit(const Tensors& outputs, const Ids& path);
  // So that no step has to allocate.
  void reserve(size_t tokens) { ids_.reserve(tokens); }

  const Ids& slot_positions() const { return slot_positions_; }
  const Ids& row_positions() const { return row_positions_; }

 private:
  static constexpr size_t kHistory = 256;  // evicted tokens that are kept, for going back

  size_t slot_of(size_t position) const;
  char* cached(size_t head, size_t slot) const;
  char* evicted(size_t head, size_t position) const;
  bool can_go_back(size_t length) const;
  void go_back(size_t length);
  void move_sinks();
  void thin();
  template <class T>
  void fill_row(const Rows& rows, size_t row, T* mask);

  const Signature& signature_;
  size_t heads_, head_bytes_;  // all layers' K and V heads, and one token's bytes in one of them
  size_t stride_, n_sinks_ = 0, n_evicted_ = 0;
  Ids ids_, slot_positions_, row_positions_;
  Buffer tokens_, cos_, sin_, mask_, cache_, history_;
  std::vector<float> sink_keys_;  // as the model gave them, once they have moved
  Tensors inputs_;
  std::optional<KeyDiff> keydiff_;  // in place of the ring
};

}  // namespace ane_llama
