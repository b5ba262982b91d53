// A small model that looks over a draft tree, and says what it expects after each node.
// ane_llama/runtime/draft_model.py is the reference.
#pragma once

#include "step/logits.h"
#include "step/session.h"

namespace ane_llama {

// Its cache catches up with the large model's only when it is asked.
class DraftModel {
 public:
  DraftModel(Session& session, const InputManager& large);
  // Call it before each generation, once the large model holds the prompt.
  void start(size_t expected_tokens);
  // For the tree's first rows, as many as fit one call. Valid until the next.
  const std::vector<Top>& forecast(const Rows& tree);
  uint64_t bytes_read() const { return session_.bytes_read(); }

 private:
  // The large model may have spare ids that this one lacks.
  int32_t own(int32_t token) const;
  size_t left() const { return large_.ids().size() - session_.manager().ids().size(); }
  size_t step_rows() const;
  // Makes the next tokens of the text the rows, and the path too.
  void take_chain(size_t count);

  Session& session_;
  const InputManager& large_;
  std::vector<LogitSpan> all_ids_;
  // These keep their memory from step to step.
  Rows rows_;
  Ids path_;
  std::vector<Top> tops_;
};

}  // namespace ane_llama
