// A tokenizer's regular expression, which export compiled for this backtracking machine.
#pragma once

#include "file/tables.h"

namespace ane_llama {

// `bounds` is a range's first code, the code after its last, and so on.
bool is_in_class(const Array<int32_t>& bounds, int32_t code);

class Pattern {
 public:
  using Span = std::pair<size_t, size_t>;

  Pattern(const Arrays& arrays, size_t number);
  // From the left, and none that is empty.
  std::vector<Span> find_all(std::string_view text) const;

 private:
  enum class Op : uint8_t { kTake, kFork, kJump, kMatch, kAhead, kNotAhead, kAtomic, kBehind };
  struct Instruction {
    Op op;
    size_t argument;
    Array<int32_t> characters;
  };
  struct Thread {
    size_t counter, place;
  };
  struct Search {
    std::string_view text;
    size_t steps_left;
    std::vector<Thread> waiting;
  };

  // Where the match ends, or npos.
  size_t run(Search& search, Thread start, size_t least_end, size_t depth) const;
  // False if the thread fails.
  bool advance(Search& search, Thread& thread, size_t depth) const;

  std::vector<Instruction> program_;
};

}  // namespace ane_llama
