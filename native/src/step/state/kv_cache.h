// Attention's state: a store of K and V, a policy that evicts from it, and a log to undo that.
#pragma once

#include "step/state/policy.h"
#include "step/state/rotation.h"
#include "step/state/state.h"

namespace ane_llama {

// Where the graph takes an offset off the keys, RoPE counts from an origin that follows the text.
// Far from its origin it would rotate the bias away from that offset, and fp16 would lose the
// scores. Attention sees only distances, so the origin changes nothing else.
class KvCache : public GroupState {
 public:
  KvCache(const Signature& signature, const CacheGroup& group);

  void reset() override;
  void prepare(const StepRows& step, Tensors& inputs) override;
  void commit(const Tensors& outputs, const Ids& path) override;
  std::any snapshot() const override { return held_; }
  void restore(const std::any& snapshot) override { held_ = std::any_cast<const Held&>(snapshot); }
  void write(const std::any& snapshot, ArrayWriter& arrays) const override;
  std::any read(const Arrays& arrays, size_t length, const Eviction& eviction) const override;
  void narrow(Method& body) const override;
  size_t room() const override;
  bool can_rewind(size_t length) const override;
  void rewind(size_t length) override;

  std::unique_ptr<Policy> policy_for(const Eviction& eviction) const;
  // Only while nothing is evicted, or to match a snapshot.
  void choose(const Eviction& eviction);
  const Policy& policy() const { return *policy_; }
  bool has_sinks() const { return group_.sinks; }
  // Whether it holds all that its layers ever saw in training, as a local window does.
  bool is_exact() const { return !group_.sinks && policy_->size + 1 == group_.window; }
  size_t sink_shift() const { return policy_->sink_shift(held_.length); }
  Ids slot_positions() const;

 private:
  struct Held {
    Store store;
    UndoLog log;
    size_t length;
    std::vector<char> original_sinks;  // their keys as the model gave them, while they are moved
  };

  size_t width_for(size_t length) const;
  // Sized for a text of that length, which the caller fills in.
  Held empty_cache(size_t length) const;
  bool moves_origin() const { return held_.store.planes > kOriginalKeys; }
  size_t origin_at(size_t position) const;
  size_t filled() const { return held_.length - policy_->evicted(held_.length); }
  size_t evicted_since(size_t length) const;
  template <class T>
  void fill_level(int32_t position, T* cos, T* sin, T* mask) const;
  template <class T>
  void fill_rows(const StepRows& step, T* mask);
  template <class T>
  void fill_query_scales(const StepRows& step, T* scales) const;
  void save_sinks();
  void rotate_since(size_t origin, size_t shift);
  void rotate_head(size_t layer, size_t head, size_t count);

  const Method& body_;
  const CacheGroup& group_;
  bool flexible_;
  size_t rows_;  // of the last step
  size_t origin_stride_;
  Held held_;
  std::unique_ptr<Policy> policy_;
  Rotation rotation_;
  Buffer cos_, sin_, query_scales_, mask_;
  std::vector<size_t> level_rows_;  // a row of each depth of the step's tree
};

}  // namespace ane_llama
