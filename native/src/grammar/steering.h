// Which tokens may come next, as a reply goes through reasoning, text and calls. Reasoning is
// always free. A call is held to its tool's schema from where it shows itself, and ends the reply.
#pragma once

#include "grammar/calls.h"
#include "grammar/token_masks.h"
#include "step/logit_rules.h"
#include "text/reasoning.h"

namespace ane_llama {

struct ReplyRules {
  Json schema;                  // null for none
  std::vector<Json> functions;  // that may be called
  bool must_call = false;
  std::vector<CallForm> call_forms;
  std::string end_tag;

  bool binds_answer() const { return !schema.is_null() || must_call; }
};

class Steering : public Constraint {
 public:
  // Refuses a schema that cannot be enforced. `vocab_size` leaves out a head's spare rows.
  Steering(const ReplyRules& rules, const Tokenizer& tokenizer, const Ids& prompt,
           const ThinkTags& think, Ids stop_ids, size_t vocab_size);

  void apply(float* logits) override;
  void accept(int32_t token) override;
  bool is_stop(int32_t token) const override;
  bool is_finished() const override;

  // Where calls begin in the answer. Until it `is_over`, also where they may yet begin.
  std::optional<size_t> calls_start(bool is_over) const;
  // None if the reply was cut inside them.
  std::vector<Call> calls();

 private:
  // One of the things that the text may be.
  struct Branch {
    Automaton::State state;
    const CallSyntax* calls = nullptr;
    bool by_choice = false;  // beside others, only if the model's top token takes it
    bool opens_reasoning = false;
  };
  using Branches = std::vector<Branch>;

  Rules write_rules(const ReplyRules& rules);
  Branches answers_after(std::string_view text);
  Branches calls_after(std::string_view text);
  void allow_space();
  void look_for_calls();
  void look_for_trigger();
  bool may_end() const;
  void apply_grammar(float* logits);
  template <class Fits>
  void ban_overruns(std::string_view text, std::string_view tag, Fits fits, float* logits) const;

  const Tokenizer& tokenizer_;
  Ids stop_ids_;
  size_t vocab_size_;
  bool binds_answer_;
  std::optional<Rule> answer_;
  std::vector<Rule> think_openings_;
  std::vector<CallSyntax> syntaxes_;
  std::map<Rule, Rule> spaced_;  // the answer and the calls, each after some white space
  Automaton automaton_;
  TokenMasks masks_;
  Speller speller_;
  Splitter splitter_;
  Branches branches_;     // none while the text is free
  size_t undecided_ = 0;  // no call begins before this place in the answer
  bool is_text_ = false;  // an answer that began otherwise than a bare call does
};

}  // namespace ane_llama
