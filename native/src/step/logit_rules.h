// What changes a row of logits before sampling: biases, the repetition penalty and bans.
#pragma once

#include "file/generation.h"

namespace ane_llama {

// What limits the tokens of one generation, by the text so far.
class Constraint {
 public:
  virtual ~Constraint() = default;
  // Sets the logits of the tokens that may not come next to minus infinity.
  virtual void apply(float* logits) = 0;
  virtual void accept(int32_t token) = 0;
  virtual bool is_stop(int32_t token) const = 0;
  // Whether nothing more can follow.
  virtual bool is_finished() const = 0;
};

class LogitRules {
 public:
  // It keeps a reference to `model`. `vocab_size` leaves out a head's spare rows.
  LogitRules(const GenerationDefaults& model, double repetition_penalty, size_t vocab_size,
             const Ids& prompt);

  // In transformers' order.
  void apply(float* logits) const;
  // A sampled token becomes part of the text.
  void accept(int32_t token);

 private:
  void extend_text(int32_t token);
  bool text_ends_in(const Ids& ids) const;
  bool is_in_vocabulary(int32_t id) const { return static_cast<size_t>(id) < is_seen_.size(); }
  void suppress(const Ids& ids, float* logits) const;

  const GenerationDefaults& model_;
  float penalty_;
  bool is_first_token_ = true;
  std::vector<bool> is_seen_;
  Ids seen_;  // each id of the text, once
  size_t look_back_ = 0;
  Ids text_end_;  // at most `look_back_` ids
};

}  // namespace ane_llama
