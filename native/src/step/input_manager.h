// The host's side of a step: padding, the tree of rows, and the states that outlive it.
// docs/runner-contract.md has the rules.
#pragma once

#include "step/state/kv_cache.h"
#include "step/waypoints.h"

namespace ane_llama {

// Row i follows row parents[i], and row 0 has the parent -1.
struct Rows {
  Ids tokens, parents;
};

class InputManager {
 public:
  struct Snapshot {
    Ids ids;
    Eviction eviction;
    std::vector<std::any> states;
    Waypoints::Taken waypoints;
  };

  explicit InputManager(const Signature& signature);

  // Becomes as if only the start of `ids` had been fed, and returns that length. The last id is
  // always left to feed.
  // A prompt that `is_kept` will have others begin as it does.
  size_t reuse(const Ids& ids, const Eviction& eviction, bool is_kept = false);
  // How many positions the next step may span.
  size_t room() const;
  // How many of a prompt's tokens the next step takes, with that many left to feed.
  size_t prompt_step(size_t left) const;
  // The body's inputs, in the smallest shape that the file offers for these rows.
  const Tensors& prepare(const Rows& rows);
  // The name and the shapes for the last prepared step.
  const Method& method() const { return method_; }
  // Keeps a path of the prepared rows, from row 0 down. `outputs` is the body's.
  void commit(const Tensors& outputs, const Ids& path);
  // So that no step has to allocate.
  void reserve(size_t tokens) { ids_.reserve(tokens); }

  // A copy of all that is committed, for a manager of the same signature.
  Snapshot snapshot() const;
  void restore(const Snapshot& snapshot);

  // Becomes as if just made.
  void reset() { go_back(0); }
  // Later prompts may begin with all that is committed now.
  void take_waypoint() { waypoints_.take(ids_.size(), system_end()); }
  const Ids& ids() const { return ids_; }
  // In the order of the signature's groups.
  const std::vector<std::unique_ptr<GroupState>>& states() const { return states_; }

  // How many of the committed tokens are no longer held.
  size_t evicted_tokens() const;
  // How many of the latest tokens are certain to be held, under that choice.
  size_t sure_window(const Eviction& eviction) const;
  // The K/V caches that limit what the model remembers.
  const std::vector<const KvCache*>& lossy_caches() const { return lossy_; }

 private:
  std::unique_ptr<GroupState> new_state(const CacheGroup& group);
  // Too few pinned tokens are not worth a step of their own, and so end none.
  size_t system_end() const {
    return eviction_.n_sinks >= signature_.seq_length ? eviction_.n_sinks : 0;
  }
  void go_back(size_t length);
  void choose(const Eviction& eviction);

  const Signature& signature_;
  Method method_;
  std::vector<std::unique_ptr<GroupState>> states_;
  std::vector<GroupState*> rewinding_;
  Waypoints waypoints_;  // of the others
  std::vector<KvCache*> caches_;
  std::vector<const KvCache*> lossy_;
  Ids ids_;
  Eviction eviction_;
  StepRows step_;
  Buffer tokens_;
  Tensors inputs_;
};

}  // namespace ane_llama
