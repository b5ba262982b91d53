// Following a text through a grammar. A state is a set of stacks, and is made when first reached.
#pragma once

#include <array>
#include <map>
#include <tuple>

#include "grammar/rules.h"

namespace ane_llama {

class Automaton {
 public:
  using State = int32_t;
  static constexpr State kDead = 0;

  explicit Automaton(Rules rules);

  // From any other state than kDead, the text can be finished.
  State start(Rule rule);
  State after(State state, Symbol symbol) {
    const State known = symbol < kBytes ? states_[state].next[symbol] : kUnknown;
    return known == kUnknown ? find_next(state, symbol) : known;
  }
  State after(State state, std::string_view bytes);
  bool may_end(State state) const { return states_[state].may_end; }
  bool may_go_on(State state) const { return !states_[state].tops.empty(); }
  const std::bitset<kBytes>& next_bytes(State state) const { return states_[state].bytes; }
  // The ids of the special tokens that may come next.
  Ids next_specials(State state) const;

 private:
  static constexpr State kUnknown = -1;
  static constexpr int32_t kBottom = -1;

  // A place in a rule, on top of the frame to go on from. Stacks share their lower frames.
  struct Frame {
    Rule rule;
    uint64_t progress;  // parts or repeats so far; in any order, a bit for each item
    int32_t below;

    bool operator<(const Frame& other) const {
      return std::tie(rule, progress, below) < std::tie(other.rule, other.progress, other.below);
    }
  };
  struct Known {
    Ids tops;  // frames that each wait for a symbol
    bool may_end;
    std::bitset<kBytes> bytes;
    std::vector<State> next;
  };

  int32_t frame(Rule rule, uint64_t progress, int32_t below);
  void unfold(int32_t number, Ids& waiting);
  State state_of(Ids waiting);
  State find_next(State state, Symbol symbol);

  Rules rules_;
  std::vector<bool> satisfiable_;
  std::vector<Frame> frames_;
  std::map<Frame, int32_t> frame_numbers_;
  std::vector<Known> states_;
  std::map<std::pair<Ids, bool>, State> state_numbers_;
};

}  // namespace ane_llama
