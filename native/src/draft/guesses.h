// What may follow a context, as many sources see it. ane_llama/runtime/guesses.py is the reference.
#pragma once

#include "file/archive.h"
#include "step/logits.h"

namespace ane_llama {

// The last tokens, each plus 1, the latest first.
using Context = std::array<uint32_t, 5>;
// Each an id above 8 bits of strength, or 0 for none.
using Guess = std::array<uint32_t, kWidth>;

uint32_t packed(int32_t id, float probability);

struct NgramTable {
  NgramTable() = default;
  NgramTable(const Files& arrays, size_t vocab_size);
  const Guess* find(int64_t context) const;

  std::vector<std::pair<int64_t, Guess>> rows;  // sorted
  Ids stand_ins;
  Guess common{};
};

class Guesses {
 public:
  static constexpr size_t kSources = 21;

  explicit Guesses(NgramTable shipped);
  void reset();
  void add_text(const Context& context, int32_t token);
  // Call it for each step, before that step's `add_prediction`s. Those come likeliest first.
  void start_step() { ++step_; }
  void add_prediction(const Context& context, const Guess& guess);
  // Null for a source that does not know the context.
  std::array<const Guess*, kSources> find(const Context& context) const;

 private:
  static constexpr size_t kKept = 3;
  struct Slot {
    uint64_t key = 0;
    uint32_t step = 0,
             written = 0;  // when it was last written to, and how many rows of that step came to it
  };
  std::pair<uint64_t, size_t> locate(const Context& context, size_t table) const;

  NgramTable shipped_;
  std::vector<Slot> slots_;
  std::vector<std::array<Guess, kKept>> guesses_;
  uint32_t step_ = 0;
};

}  // namespace ane_llama
