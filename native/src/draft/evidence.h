// What the drafter knows of the tokens that may follow a node of its tree, and their chances.
// ane_llama/runtime/draft_evidence.py is the reference.
#pragma once

#include "draft/busy_ids.h"
#include "draft/copies.h"
#include "draft/places.h"
#include "draft/sources.h"
#include "step/input_manager.h"

namespace ane_llama {

Context after(const Context& context, uint32_t token);

struct Candidate {
  Units units;
  uint32_t token = 0;
  float chance = 0;  // of following the node
};

class Evidence {
 public:
  Evidence(const Signature& signature, NgramTable shipped);
  // Forgets all but the file's table. Call it before the first step.
  void reset();
  // Adds a prompt's token to the text.
  void extend(int32_t token);
  // Remembers a step's logits, and adds the rows that were kept to the text. The head's `outputs`
  // must last until the next draft is made.
  void learn(const Tensors& outputs, const Rows& rows, const Ids& path);

  const Context& text() const { return text_; }
  Copies& copies() { return copies_; }
  // Every token that a source proposes after a node, or the draft model does if it has a
  // `forecast`. Valid until the next call.
  const std::vector<Candidate>& candidates(const Context& context, const Alignment& alignment,
                                           size_t depth, const Top* forecast);

 private:
  using Copied = std::array<Proposals, kCopySources>;
  static constexpr size_t kCandidateSlotBits = 9;  // over twice as many as can be proposed

  void add_to_context(int32_t token);
  void read_tops(const Tensors& outputs, size_t rows, const Ids& path);
  Candidate& candidate_for(uint32_t token);
  // Returns the node's part of the hidden layer.
  Units gather(const Context& context, const Copied& copied, size_t depth);
  void add_traits(Candidate& candidate, const Context& context, size_t depth) const;
  void trust_copy(uint32_t proposal);
  void blend(const Top& forecast);

  const Signature& signature_;
  Sources sources_;
  Places places_;
  Copies copies_;
  BusyIds busy_ids_;
  Context text_{};
  std::vector<uint32_t> interest_;  // for each id, how much the model predicted it lately
  // The row that the root was sampled from.
  const Tensors* outputs_ = nullptr;
  size_t root_row_ = 0;
  float best_logit_ = 0;
  // These keep their memory from step to step.
  std::vector<Context> contexts_;
  std::vector<Top> tops_;
  std::vector<Proposals> proposals_;
  std::vector<Candidate> candidates_;
  std::array<uint8_t, 1U << kCandidateSlotBits> slots_{};  // a candidate's index plus 1, by hash
};

}  // namespace ane_llama
