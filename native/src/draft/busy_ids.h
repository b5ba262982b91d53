// The ids that are worth reading in a rejected row's logits. Reading them all would be most of the
// host's work. They only inform drafts, so what is left unread cannot change the text.
#pragma once

#include "step/logits.h"

namespace ane_llama {

// A vocabulary's common tokens come first. Of the others, it keeps those near a recent one.
class BusyIds {
 public:
  explicit BusyIds(const Signature& signature);
  void reset();
  // For a token of the prompt, or one that a kept row predicted.
  void mark(size_t id) { last_marked_[id / kRunLength] = step_; }
  // Ends a step.
  const std::vector<LogitSpan>& take_spans();
  const std::vector<LogitSpan>& all() const { return all_; }

 private:
  bool is_busy(size_t run) const;

  std::vector<LogitSpan> all_, busy_;
  std::vector<size_t> last_marked_;  // for each run of ids, a step
  size_t step_ = 0;
};

}  // namespace ane_llama
