// A tree of draft tokens for the rows that a decode step would leave idle.
// ane_llama/runtime/drafting.py is the reference.
#pragma once

#include <optional>

#include "draft/draft_model.h"
#include "draft/evidence.h"

namespace ane_llama {

class Drafter {
 public:
  Drafter(const Signature& signature, NgramTable shipped);
  // It must be shown the prompt and every step.
  Evidence& evidence() { return evidence_; }
  // If there is one, it looks over each tree in one call, and the tree is grown again.
  std::optional<DraftModel>& model() { return model_; }
  // The likeliest tree of at most `room` levels.
  void draft(int32_t root, size_t room, Rows& rows);

 private:
  struct Node {
    Context context;  // through its own token
    double chance;    // of being reached
    uint32_t depth;
    uint32_t number;  // in the order of their finding
    uint32_t parent;  // its number
    uint32_t above;   // its parent's index in the level above

    int32_t token() const { return static_cast<int32_t>(context[0] - 1); }
  };
  void grow(int32_t root, size_t room, Rows& rows);
  double expected_tokens(size_t start, size_t end) const;
  const Top* forecast_for(const Node& node) const;
  void choose_level(uint32_t first_number);
  void add_children(uint32_t index);
  void keep_paying_tiles();
  int32_t row_of(uint32_t number) const;

  Evidence evidence_;
  std::optional<DraftModel> model_;
  size_t rows_;
  double row_cost_;  // a row's time, as a share of a call's
  uint32_t found_ = 0;
  // These keep their memory from step to step.
  std::vector<Node> best_;  // the likeliest first
  std::vector<std::pair<Node, Top>> forecasts_;
  std::vector<Node> level_;                               // the nodes whose children come next
  std::vector<Alignment> alignments_, alignments_above_;  // of that level, and of the one before
};

}  // namespace ane_llama
