// Snapshots along the text, of the states that cannot rewind. The runner contract has the rule.
#pragma once

#include <map>

#include "step/state/state.h"

namespace ane_llama {

// Each is taken between two steps of a prompt, so it costs no call.
class Waypoints {
 public:
  using Taken = std::map<size_t, std::vector<std::any>>;  // by position

  void add(GroupState* state) { states_.push_back(state); }
  // The largest position up to `limit` that these states can go back to, from `position`.
  size_t reachable(size_t limit, size_t position) const;
  void go_back(size_t position);
  // For a new prompt. Where it left the last text, the next prompt may well leave it too.
  // With a `spacing`, a few more are wanted before its end.
  void plan(size_t length, size_t shared, size_t reused, size_t spacing);
  void before_commit(size_t start, size_t count, size_t system_end);
  void take(size_t start, size_t system_end);

  const Taken& taken() const { return taken_; }
  void replace(Taken taken);

 private:
  std::vector<GroupState*> states_;
  Taken taken_;
  std::vector<size_t> wanted_;
};

}  // namespace ane_llama
