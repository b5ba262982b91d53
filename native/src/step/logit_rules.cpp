#include "step/logit_rules.h"

#include <algorithm>

namespace ane_llama {

LogitRules::LogitRules(const GenerationDefaults& model, double repetition_penalty,
                       size_t vocab_size, const Ids& prompt)
    : model_(model), penalty_(static_cast<float>(repetition_penalty)), is_seen_(vocab_size) {
  for (const SequenceBias& rule : model.sequence_biases) {
    look_back_ = std::max(look_back_, rule.before.size());
  }
  text_end_.reserve(look_back_ + 1);
  seen_.reserve(vocab_size);
  for (const int32_t token : prompt) extend_text(token);
}

void LogitRules::apply(float* logits) const {
  for (const SequenceBias& rule : model_.sequence_biases) {
    if (is_in_vocabulary(rule.token) && text_ends_in(rule.before)) logits[rule.token] += rule.bias;
  }
  for (const int32_t id : seen_) {
    logits[id] = logits[id] > 0 ? logits[id] / penalty_ : logits[id] * penalty_;
  }
  suppress(model_.suppress_ids, logits);
  if (is_first_token_) suppress(model_.begin_suppress_ids, logits);
}

void LogitRules::accept(int32_t token) {
  extend_text(token);
  is_first_token_ = false;
}

void LogitRules::extend_text(int32_t token) {
  if (!is_seen_[token]) seen_.push_back(token);
  is_seen_[token] = true;
  text_end_.push_back(token);
  if (text_end_.size() > look_back_) text_end_.erase(text_end_.begin());
}

bool LogitRules::text_ends_in(const Ids& ids) const {
  return ids.size() <= text_end_.size() && std::equal(ids.rbegin(), ids.rend(), text_end_.rbegin());
}

void LogitRules::suppress(const Ids& ids, float* logits) const {
  for (const int32_t id : ids) {
    if (is_in_vocabulary(id)) logits[id] = kBanned;
  }
}

}  // namespace ane_llama
