#include "grammar/steering.h"

#include <algorithm>
#include <cctype>

namespace ane_llama {
namespace {

constexpr float kForbidden = -std::numeric_limits<float>::infinity();

size_t occurrences(std::string_view text, std::string_view part) {
  return (text.size() - replaced(text, part, "").size()) / part.size();
}

// Inside code or a sentence, a trigger is only spoken of.
bool may_precede_a_call(std::string_view before) {
  const std::string_view line = before.substr(before.rfind('\n') + 1);
  const std::string_view words = trimmed_right(line);
  if (occurrences(before, "```") % 2 == 1 || occurrences(line, "`") % 2 == 1) return false;
  if (words.empty()) return !starts_with(line, "    ") || trimmed_left(before).empty();
  const auto last = static_cast<uint8_t>(words.back());
  const bool ends_sentence = std::string_view(".!?:").find(words.back()) != std::string_view::npos;
  const bool is_beyond_ascii = last > INT8_MAX;
  return ends_sentence || is_beyond_ascii || (words == line && std::isalnum(last) != 0);
}

}  // namespace

Steering::Steering(const ReplyRules& rules, const Tokenizer& tokenizer, const Ids& prompt,
                   const ThinkTags& think, Ids stop_ids, size_t vocab_size)
    : tokenizer_(tokenizer),
      stop_ids_(std::move(stop_ids)),
      vocab_size_(vocab_size),
      binds_answer_(rules.binds_answer()),
      automaton_(write_rules(rules)),
      masks_(automaton_, tokenizer, vocab_size),
      speller_(tokenizer, prompt),
      splitter_(think, kFragmentBytes) {
  if ((answer_ && automaton_.start(*answer_) == Automaton::kDead) ||
      (!syntaxes_.empty() && calls_after("").empty())) {
    throw bad_argument("no value fits the schema. Check its bounds and what it requires.");
  }
  if (!binds_answer_ || !splitter_.closing.empty()) return;
  branches_ = answers_after("");
  for (const Rule opening : think_openings_) {
    branches_.push_back(
        {automaton_.start(opening), nullptr, /*by_choice=*/true, /*opens_reasoning=*/true});
  }
}

// It fills in the members that come before the automaton.
Rules Steering::write_rules(const ReplyRules& reply) {
  Rules rules;
  if (!reply.schema.is_null() && !reply.must_call) {
    answer_ = SchemaRules(rules, reply.schema, "json_schema").value(reply.schema);
  }
  for (const Tags& tags : tokenizer_.own_think_tags) {
    think_openings_.push_back(spelled_rule(rules, tags.opening, tokenizer_));
  }
  for (CallForm form : reply.call_forms) {
    for (const int32_t id : stop_ids_) form.end_before(tokenizer_.special_name(id));
    syntaxes_.emplace_back(rules, std::move(form), reply.functions, tokenizer_, !reply.must_call);
    if (reply.must_call) break;
  }
  const Rule space = rules.repeat(rules.one_of(" \n"), 0, 2);
  if (answer_) spaced_[*answer_] = rules.sequence({space, *answer_});
  for (const CallSyntax& syntax : syntaxes_)
    spaced_[syntax.rule] = rules.sequence({space, syntax.rule});
  const int32_t end_id = reply.end_tag.empty() ? kNoId : tokenizer_.texts().find(reply.end_tag);
  if (end_id != kNoId) stop_ids_.push_back(end_id);
  return rules;
}

Steering::Branches Steering::calls_after(std::string_view text) {
  Branches found;
  for (const CallSyntax& syntax : syntaxes_) {
    const Automaton::State state = masks_.after_text(automaton_.start(syntax.rule), text);
    // A model that would rather write prose is led to the answer, and not to one more call.
    if (state != Automaton::kDead) found.push_back({state, &syntax, answer_.has_value()});
  }
  return found;
}

Steering::Branches Steering::answers_after(std::string_view text) {
  Branches found = calls_after(text);
  const Automaton::State state =
      answer_ ? automaton_.after(automaton_.start(*answer_), text) : Automaton::kDead;
  if (state != Automaton::kDead) found.push_back({state});
  return found;
}

// After reasoning, a model leaves a little space before its answer.
void Steering::allow_space() {
  for (Branch& branch : branches_) {
    const Rule rule = branch.calls != nullptr ? branch.calls->rule : answer_.value_or(0);
    branch.state = automaton_.start(spaced_.at(rule));
  }
}

bool Steering::is_stop(int32_t token) const {
  return std::find(stop_ids_.begin(), stop_ids_.end(), token) != stop_ids_.end();
}

bool Steering::may_end() const {
  return std::any_of(branches_.begin(), branches_.end(), [this](const Branch& branch) {
    return !branch.opens_reasoning && automaton_.may_end(branch.state);
  });
}

bool Steering::is_finished() const {
  const auto goes_on = [this](const Branch& branch) { return automaton_.may_go_on(branch.state); };
  return may_end() && std::none_of(branches_.begin(), branches_.end(), goes_on);
}

void Steering::accept(int32_t token) {
  if (is_stop(token)) return;
  speller_.push(token, splitter_.held);
  splitter_.divide();
  if (!splitter_.closing.empty()) {
    branches_.clear();
  } else if (!branches_.empty()) {
    Branches alive;
    for (Branch branch : branches_) {
      branch.state = masks_.after(branch.state, token);
      if (branch.state != Automaton::kDead) alive.push_back(branch);
    }
    branches_ = std::move(alive);
  } else if (binds_answer_) {
    branches_ = answers_after(trimmed_left(splitter_.answer.text + splitter_.held.text));
    if (splitter_.answer.empty() && trimmed_left(splitter_.held.text).empty()) allow_space();
    if (branches_.empty())
      throw Error(ANE_LLAMA_FAILED, "the answer left its schema at once. Ask again.");
  } else {
    look_for_calls();
  }
}

// With no trigger, only the whole answer can be a call.
void Steering::look_for_calls() {
  if (!syntaxes_.front().form.trigger.empty()) return look_for_trigger();
  if (is_text_) return;
  std::string shown;
  splitter_.answer.append_shown(0, splitter_.answer.size(), shown);
  auto most = CallSyntax::Beginning::kNo;
  for (const CallSyntax& syntax : syntaxes_) most = std::max(most, syntax.begins(shown));
  if (most == CallSyntax::Beginning::kYes) branches_ = calls_after(trimmed_left(shown));
  if (most == CallSyntax::Beginning::kYes && branches_.empty())
    throw unusable_call("it does not fit its tool");
  is_text_ = most == CallSyntax::Beginning::kNo;
  if (!branches_.empty())
    undecided_ = splitter_.answer.place_of(shown.size() - trimmed_left(shown).size());
}

void Steering::look_for_trigger() {
  const SpelledText& answer = splitter_.answer;
  const std::string_view text = answer.text;
  const std::string& trigger = syntaxes_.front().form.trigger;
  for (size_t found = 0; (found = text.find(trigger, undecided_)) != std::string_view::npos;) {
    undecided_ = found + 1;
    if (answer.is_printed(found) && !may_precede_a_call(text.substr(0, found))) continue;
    undecided_ = found;
    branches_ = calls_after(text.substr(found));
    if (branches_.empty()) throw unusable_call("it does not begin as the template's do");
    return;
  }
  undecided_ = std::max(undecided_, unfinished_start(text, trigger));
}

std::optional<size_t> Steering::calls_start(bool is_over) const {
  const auto is_calls = [](const Branch& branch) { return branch.calls != nullptr; };
  const auto is_whole_answer = [this](const Branch& branch) {
    return branch.calls == nullptr && automaton_.may_end(branch.state);
  };
  const auto is_whole_calls = [this](const Branch& branch) {
    return branch.calls != nullptr && automaton_.may_end(branch.state);
  };
  const auto any = [this](auto test) {
    return std::any_of(branches_.begin(), branches_.end(), test);
  };
  if (is_over && any(is_whole_answer) && !any(is_whole_calls)) return std::nullopt;
  if (any(is_calls)) return undecided_;
  if (is_over || binds_answer_ || is_text_) return std::nullopt;
  return undecided_;
}

std::vector<Call> Steering::calls() {
  splitter_.finish();
  for (const Branch& branch : branches_) {
    if (branch.calls == nullptr || !automaton_.may_end(branch.state)) continue;
    return branch.calls->read(std::string_view(splitter_.answer.text).substr(undecided_),
                              automaton_);
  }
  return {};
}

// The tokens that end a tag which the text has begun, and go on with what does not fit.
template <class Fits>
void Steering::ban_overruns(std::string_view text, std::string_view tag, Fits fits,
                            float* logits) const {
  const std::string_view missing = tag.substr(text.size() - unfinished_start(text, tag));
  const TokenTexts& texts = tokenizer_.texts();
  for (const int32_t id : texts.starting_with(missing, texts.sorted())) {
    const bool has_row = static_cast<size_t>(id) < vocab_size_;
    if (has_row && !fits(texts[id].substr(std::min(missing.size(), texts[id].size()))))
      logits[id] = kForbidden;
  }
}

void Steering::apply(float* logits) {
  if (!branches_.empty()) return apply_grammar(logits);
  if (!splitter_.closing.empty()) {
    if (!binds_answer_) return;
    for (const int32_t id : stop_ids_) {  // the answer is still to come
      if (static_cast<size_t>(id) < vocab_size_) logits[id] = kForbidden;
    }
    const auto fits = [this](std::string_view rest) {
      return !answers_after(trimmed_left(rest)).empty();
    };
    return ban_overruns(splitter_.held.text, splitter_.closing, fits, logits);
  }
  const std::string& trigger = syntaxes_.front().form.trigger;
  const std::string text = splitter_.answer.text.substr(undecided_) + splitter_.held.text;
  const auto fits = [&](std::string_view rest) {
    return !calls_after(trigger + std::string(rest)).empty();
  };
  const std::string_view before = std::string_view(splitter_.answer.text).substr(0, undecided_);
  if (!trigger.empty() && may_precede_a_call(before)) ban_overruns(text, trigger, fits, logits);
}

void Steering::apply_grammar(float* logits) {
  const auto top = static_cast<int32_t>(std::max_element(logits, logits + vocab_size_) - logits);
  Branches offered;
  for (const Branch& branch : branches_) {
    if (!branch.by_choice || masks_.after(branch.state, top) != Automaton::kDead)
      offered.push_back(branch);
  }
  if (offered.empty()) offered = branches_;

  std::vector<bool> allowed(vocab_size_);
  for (const Branch& branch : offered) {
    if (const int32_t forced = masks_.forced(branch.state); forced != kNoId) {
      allowed[forced] = true;
      continue;
    }
    const std::vector<bool>& own = masks_.allowed(branch.state);
    for (size_t id = 0; id < vocab_size_; ++id) allowed[id] = allowed[id] || own[id];
  }
  for (const int32_t id : stop_ids_) {
    if (static_cast<size_t>(id) < vocab_size_) allowed[id] = may_end();
  }
  if (std::find(allowed.begin(), allowed.end(), true) == allowed.end()) {
    throw Error(ANE_LLAMA_FAILED,
                "no token of this model goes on with the schema. Use a simpler one.");
  }
  for (size_t id = 0; id < vocab_size_; ++id) {
    if (!allowed[id]) logits[id] = kForbidden;
  }
}

}  // namespace ane_llama
