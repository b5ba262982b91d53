// What the last step's rows predicted for each place of the text, whatever tokens led there.
// ane_llama/runtime/draft_places.py is the reference.
#pragma once

#include "draft/ngram_table.h"
#include "step/input_manager.h"

namespace ane_llama {

class Places {
 public:
  explicit Places(size_t rows);
  // Each row's proposals, in a step that added `kept` rows to the text.
  void learn(const Rows& rows, const std::vector<Proposals>& proposals, size_t kept);
  // To follow any node of that depth: for the place before, the place itself and the next.
  // Null past the last row.
  const Proposals* propose(size_t depth, size_t source) const {
    return depth + source < by_place_.size() ? &by_place_[depth + source] : nullptr;
  }

 private:
  Proposals mean_of_gathered();

  std::vector<Proposals> by_place_;  // from the new root's own place on
  // These keep their memory from step to step.
  std::vector<size_t> depths_;
  std::vector<uint32_t> gathered_;  // the proposals of one depth's rows
};

}  // namespace ane_llama
