// The drafter's sources: what may follow a context. ane_llama/runtime/draft_sources.py is the
// reference.
#pragma once

#include "draft/ngram_table.h"

namespace ane_llama {

// The last tokens, each plus 1, the latest first.
using Context = std::array<uint32_t, 5>;

class Sources {
 public:
  explicit Sources(NgramTable table) : table_(std::move(table)) {}
  void reset();
  void add_text(const Context& context, int32_t token);
  // Call it for each step, before that step's `add_prediction`s. Those come likeliest first.
  void start_step() { ++step_; }
  void add_prediction(const Context& context, const Proposals& proposals);
  // Null for a source that does not know the context.
  std::array<const Proposals*, kTokenSources> propose(const Context& context) const;
  const Scorer& scorer() const { return table_.scorer(); }

 private:
  static constexpr size_t kAges = 3;
  struct Slot {
    uint64_t key = 0;
    uint32_t step = 0;  // when it was last written to; 0 if it is empty
    uint32_t rows = 0;  // how many rows of that step came to it

    bool holds(uint64_t other) const { return step > 0 && key == other; }
  };

  using ByAge = std::array<Proposals, kAges>;  // the newest first

  ByAge& proposals_for(size_t slot);

  NgramTable table_;
  std::vector<Slot> slots_;
  // A slot gets its proposals when it is first written to, so a short text touches little memory.
  std::vector<ByAge> proposals_;
  std::vector<int32_t> places_;  // for each slot, among those; or -1
  uint32_t step_ = 0;
};

}  // namespace ane_llama
