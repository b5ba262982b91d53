// The tokens that may come next, in a state of a grammar.
#pragma once

#include "grammar/automaton.h"
#include "tokenizer/tokenizer.h"

namespace ane_llama {

class TokenMasks {
 public:
  using State = Automaton::State;

  // `size` leaves out tokens that the model has no row for.
  TokenMasks(Automaton& automaton, const Tokenizer& tokenizer, size_t size)
      : automaton_(automaton), tokenizer_(tokenizer), size_(size) {}

  State after(State state, int32_t token);
  // The names of special tokens in it stand for those tokens.
  State after_text(State state, std::string_view text);
  // Valid until the next call.
  const std::vector<bool>& allowed(State state);
  // Where only one text can follow, its first token as the tokenizer divides it; or kNoId. A model
  // goes astray after a division that it never saw in training.
  int32_t forced(State state);

 private:
  Ids spelling_of(const std::string& text) const;
  bool could_run_past(State state, std::string_view text);

  Automaton& automaton_;
  const Tokenizer& tokenizer_;
  size_t size_;
  std::map<State, std::vector<bool>> masks_;
};

}  // namespace ane_llama
