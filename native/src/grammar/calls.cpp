#include "grammar/calls.h"

#include <algorithm>

#include "text/unicode.h"

namespace ane_llama {
namespace {

constexpr std::string_view kLayout = " \n";  // the white space of a form's texts
constexpr uint64_t kSpareSpace = 2;          // bounded, so that it cannot run on

std::string without_layout(std::string_view text) {
  return replaced(replaced(text, " ", ""), "\n", "");
}

void skip_layout(std::string_view& rest) {
  rest.remove_prefix(std::min(rest.find_first_not_of(kLayout), rest.size()));
}

// Moves past a form's text, whatever its white space.
bool accept_fixed(std::string_view& text, std::string_view fixed) {
  std::string_view rest = text;
  for (skip_layout(fixed); !fixed.empty(); skip_layout(fixed)) {
    skip_layout(rest);
    if (remove_start(fixed, kIdMark)) {
      rest.remove_prefix(std::min(kIdLength, rest.size()));
    } else if (remove_start(rest, fixed.substr(0, 1))) {
      fixed.remove_prefix(1);
    } else {
      return false;
    }
  }
  text = rest;
  return true;
}

void expect_fixed(std::string_view& rest, std::string_view fixed) {
  if (!accept_fixed(rest, fixed)) throw unusable_call("it lacks " + std::string(fixed));
}

// Moves past the longest of the words that comes next, and gives its index.
size_t expect_longest(std::string_view& rest, const std::vector<std::string>& words) {
  skip_layout(rest);
  size_t best = words.size();
  for (size_t index = 0; index < words.size(); ++index) {
    const bool is_longer = best == words.size() || words[index].size() > words[best].size();
    if (is_longer && starts_with(rest, words[index])) best = index;
  }
  if (best == words.size()) throw unusable_call("it has an unknown name");
  rest.remove_prefix(words[best].size());
  return best;
}

// What stands between a key and a bare text, and belongs to the layout.
std::string_view padding_of(const CallForm& form) {
  return std::string_view(form.after_key).substr(trimmed_right(form.after_key).size());
}

}  // namespace

Error unusable_call(const std::string& why) {
  return {ANE_LLAMA_BAD_CALL, "the model wrote a tool call that cannot be used, because " + why +
                                  ". Ask again, or use another model."};
}

Rule spelled_rule(Rules& rules, std::string_view text, const Tokenizer& tokenizer) {
  std::vector<Rule> parts;
  while (!text.empty()) {
    const AddedToken* special = tokenizer.special_at(text);
    parts.push_back(special != nullptr ? rules.special(special->id)
                                       : rules.text(text.substr(0, 1)));
    text.remove_prefix(special != nullptr ? special->content.size() : 1);
  }
  return rules.sequence(std::move(parts));
}

class CallSyntax::Writer {
 public:
  Writer(Rules& rules, const CallForm& form, const Tokenizer& tokenizer, bool loose)
      : rules_(rules), form_(form), tokenizer_(tokenizer), loose_(loose) {}

  Rule fixed(std::string_view text) const {
    std::vector<Rule> parts;
    while (!text.empty()) {
      const size_t spaces = std::min(text.find_first_not_of(kLayout), text.size());
      const size_t word = std::min({text.find_first_of(kLayout), text.find(kIdMark), text.size()});
      if (remove_start(text, kIdMark)) {
        parts.push_back(rules_.repeat(rules_.one_of("a-zA-Z0-9"), kIdLength, kIdLength));
      } else if (spaces > 0 && loose_) {
        parts.push_back(space(spaces));
      } else {
        parts.push_back(spelled_rule(rules_, text.substr(0, spaces + word), tokenizer_));
      }
      text.remove_prefix(spaces + word);
    }
    return rules_.sequence(std::move(parts));
  }

  Rule space(uint64_t usual) const {
    return rules_.repeat(rules_.one_of(kLayout), 0, loose_ ? usual + kSpareSpace : 0);
  }

  Rule call(const Json& function, Tool& tool) const {
    tool.name = function["name"].text();
    const Json parameters = function["parameters"];
    const Spelling spelling{loose_, form_.values != CallForm::Values::kJson,
                            form_.values == CallForm::Values::kPython};
    SchemaRules schema(rules_, parameters, "the schema of " + tool.name, spelling);
    if (!parameters.is_null() && !parameters.is_object())
      throw schema.refusal("it is not an object");
    schema.allow_only(parameters, " type properties required additionalProperties ");
    schema.value(parameters);  // which refuses what is malformed

    std::vector<Rule> pairs;
    uint64_t required = 0;
    for (const Property& property : schema.properties(parameters)) {
      if (pairs.size() == Rules::kMostInAnyOrder) throw schema.refusal("it has over 64 properties");
      if (property.is_required) required |= uint64_t{1} << pairs.size();
      tool.keys.emplace_back(property.key);
      tool.json_values.push_back(schema.value(property.schema));
      const Rule key = rules_.text(form_.spelled_key(property.key));
      pairs.push_back(
          rules_.sequence({key, after_key(schema, property.schema, tool.json_values.back())}));
    }
    // In any order: a model that skips a key can still come back to it.
    const Rule arguments = rules_.any_order(pairs, required, fixed(form_.between_arguments));
    std::vector<Rule> ways = {
        rules_.sequence({fixed(form_.before_key), arguments, fixed(form_.after_arguments)})};
    if (required == 0) ways.push_back(fixed(form_.no_arguments));
    return rules_.sequence({rules_.text(tool.name), rules_.choice(ways)});
  }

 private:
  Rule after_key(SchemaRules& schema, const Json& property, Rule json_value) const {
    if (form_.values != CallForm::Values::kText) {
      return rules_.sequence({fixed(form_.after_key), json_value, fixed(form_.after_value)});
    }
    return rules_.sequence({fixed(trimmed_right(form_.after_key)), rules_.text(padding_of(form_)),
                            schema.value(property, trimmed_left(form_.after_value)),
                            spelled_rule(rules_, form_.after_value, tokenizer_)});
  }

  Rules& rules_;
  const CallForm& form_;
  const Tokenizer& tokenizer_;
  bool loose_;
};

CallSyntax::CallSyntax(Rules& rules, CallForm call_form, const std::vector<Json>& functions,
                       const Tokenizer& tokenizer, bool is_chosen)
    : form(std::move(call_form)) {
  const Writer writer(rules, form, tokenizer, is_chosen);
  std::vector<Rule> calls;
  calls.reserve(functions.size());
  for (const Json& function : functions)
    calls.push_back(writer.call(function, tools_.emplace_back()));
  const Rule call = rules.choice(std::move(calls));
  const std::string_view after_trigger = std::string_view(form.opening).substr(form.trigger.size());
  const bool may_space = !form.trigger.empty() && trimmed_left(after_trigger) == after_trigger;
  std::vector<Rule> parts = {writer.fixed(form.trigger),
                             may_space ? writer.space(0) : rules.text(""),
                             writer.fixed(after_trigger), call};
  if (is_chosen && form.between_calls) {
    const Rule another = rules.sequence({writer.fixed(*form.between_calls), call});
    parts.push_back(rules.repeat(another, 0, Rules::kEndless));
  }
  parts.push_back(writer.fixed(form.closing));
  rule = rules.sequence(std::move(parts));
}

CallSyntax::Beginning CallSyntax::begins(std::string_view text) const {
  const std::string written = without_layout(text);
  Beginning found = Beginning::kNo;
  for (const Tool& tool : tools_) {
    // An answer in JSON may have a name too, so the key of the arguments belongs to the proof.
    const std::string_view to_arguments =
        std::string_view(form.before_key).substr(0, form.before_key.find(':'));
    const std::string proof = without_layout(form.opening + tool.name + std::string(to_arguments));
    if (starts_with(written, proof)) return Beginning::kYes;
    if (starts_with(proof, written)) found = Beginning::kPerhaps;
  }
  return found;
}

std::vector<Call> CallSyntax::read(std::string_view text, Automaton& automaton) const try {
  std::vector<Call> calls;
  expect_fixed(text, form.opening);
  while (true) {
    calls.push_back(read_call(text, automaton));
    std::string_view rest = text;
    if (accept_fixed(rest, form.closing) && trimmed_left(rest).empty()) return calls;
    expect_fixed(text, form.between_calls.value_or(form.closing));
  }
} catch (const Damage&) {
  throw unusable_call("an argument is not valid JSON, or is nested too deeply");
}

Call CallSyntax::read_call(std::string_view& rest, Automaton& automaton) const {
  std::vector<std::string> names, keys;
  names.reserve(tools_.size());
  for (const Tool& each : tools_) names.push_back(each.name);
  const Tool& tool = tools_[expect_longest(rest, names)];
  keys.reserve(tool.keys.size());
  for (const std::string& key : tool.keys) keys.push_back(form.spelled_key(key));

  std::string members;
  if (!accept_fixed(rest, form.no_arguments)) {
    do {
      expect_fixed(rest, members.empty() ? form.before_key : form.between_arguments);
      const size_t index = expect_longest(rest, keys);
      expect_fixed(rest, form.after_key);
      append_item(json_quoted(tool.keys[index]) + ": " +
                      read_value(rest, tool.json_values[index], automaton),
                  members);
    } while (!accept_fixed(rest, form.after_arguments));
  }
  return {"", tool.name, Json::parse("{" + members + "}")};
}

// With no quotes, only the tool's schema tells the number 7 from the text "7".
std::string CallSyntax::read_value(std::string_view& rest, Rule json_value,
                                   Automaton& automaton) const {
  if (form.values != CallForm::Values::kText) {
    std::string value = Json::parse_start(rest).written();
    expect_fixed(rest, form.after_value);
    return value;
  }
  remove_start(rest, padding_of(form));
  std::string_view text = rest.substr(0, rest.find(form.after_value));
  rest.remove_prefix(text.size());
  expect_fixed(rest, form.after_value);
  const bool fits_as_json = automaton.may_end(automaton.after(automaton.start(json_value), text));
  return fits_as_json && !starts_with(text, "\"") ? Json::parse_start(text).written()
                                                  : json_quoted(text);
}

}  // namespace ane_llama
