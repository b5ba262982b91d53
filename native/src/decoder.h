// The one decode loop, on ids. Plain decoding is speculation with an empty draft.
#pragma once

#include <functional>

#include "draft/drafter.h"
#include "step/logit_rules.h"
#include "step/session.h"

namespace ane_llama {

struct Generation {
  Ids prompt;
  Ids tokens;
  std::string text, reasoning;
  std::string tool_calls = "[]";
  std::string warning;
  const char* stop_reason = nullptr;
  size_t reused_tokens = 0;
  size_t evicted_tokens = 0;
  size_t prefill_calls = 0;
  size_t decode_calls = 0;
  uint64_t bytes_read = 0;  // of weights and of the cache, by all those calls
  double prefill_seconds = 0;
  double decode_seconds = 0;
};

struct Listener {
  std::function<bool(int32_t)> ends_text;   // sees each id as it is sampled
  std::function<bool()> goes_on;            // asked before each call of the model
  std::function<void()> after_prompt = {};  // for saving it, while the cache holds just that
  Constraint* constraint = nullptr;
};

class Decoder {
 public:
  // `vocab_size` leaves out a head's spare rows.
  Decoder(const Signature& signature, std::unique_ptr<Engine> engine, NgramTable table,
          Ids stop_ids, size_t vocab_size);

  // Feeds what the cache lacks of the result's prompt, and fills in the result. `params` is
  // resolved, and a limit of 0 in it is none.
  void decode(const ane_llama_params& params, const Listener& listener, Generation& result);

  // How many of the latest tokens are certain to be held, with these sinks and this eviction.
  size_t sure_window(const ane_llama_params& params) const;
  // `small` must outlive this.
  void draft_with(Decoder& small) { drafter_.model().emplace(small.session_, manager()); }
  InputManager& manager() { return session_.manager(); }
  const Ids& stop_ids() const { return stop_ids_; }
  size_t vocab_size() const { return vocab_size_; }

 private:
  uint64_t bytes_read();
  void take_chain(const Ids& prompt, size_t start, size_t end);
  const Tensors* prefill(const ane_llama_params& params, const Listener& listener,
                         Generation& result);

  const Signature& signature_;
  Session session_;
  Drafter drafter_;
  Ids stop_ids_;
  size_t vocab_size_;
  Rows rows_;
  Ids path_;  // the rows to commit
  std::vector<float> logits_;
};

// How many tokens to reserve memory for. A generation that outgrows it allocates only as its
// vectors double.
size_t expected_tokens(const ane_llama_params& params);

}  // namespace ane_llama
