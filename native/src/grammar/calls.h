// A run of tool calls in one form: its rules, and reading a text that followed them.
#pragma once

#include "grammar/automaton.h"
#include "grammar/schema.h"
#include "text/call_form.h"

namespace ane_llama {

// The names of special tokens in it stand for those tokens.
Rule spelled_rule(Rules& rules, std::string_view text, const Tokenizer& tokenizer);

class CallSyntax {
 public:
  // Of the model's own accord there may be several calls, with white space a little unlike the
  // template's. `functions` each have a name.
  CallSyntax(Rules& rules, CallForm call_form, const std::vector<Json>& functions,
             const Tokenizer& tokenizer, bool is_chosen);

  // How far a text, which has no trigger, shows itself to be a call.
  enum class Beginning : uint8_t { kNo, kPerhaps, kYes };
  Beginning begins(std::string_view text) const;
  // The text must fit `rule`.
  std::vector<Call> read(std::string_view text, Automaton& automaton) const;

  CallForm form;
  Rule rule = 0;

 private:
  struct Tool {
    std::string name;
    std::vector<std::string> keys;
    std::vector<Rule> json_values;  // for each key
  };
  class Writer;

  Call read_call(std::string_view& rest, Automaton& automaton) const;
  std::string read_value(std::string_view& rest, Rule json_value, Automaton& automaton) const;

  std::vector<Tool> tools_;
};

Error unusable_call(const std::string& why);

}  // namespace ane_llama
