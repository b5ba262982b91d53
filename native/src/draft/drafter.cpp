#include "draft/drafter.h"

#include <algorithm>
#include <cmath>

namespace ane_llama {
namespace {

constexpr float kDraftTemperature = 0.6F;  // sharper than the model's own, as decoding usually is
constexpr uint32_t kNoParent = UINT32_MAX;

Context after(const Context& context, uint32_t token) {
  return {token + 1, context[0], context[1], context[2], context[3]};
}

Proposals proposals_of(const Top& top) {
  std::array<float, kWidth> weights{};
  float total = 0;
  for (size_t rank = 0; rank < kWidth; ++rank) {
    weights[rank] = std::exp((top.logits[rank] - top.logits[0]) / kDraftTemperature);
    total += weights[rank];
  }
  Proposals proposals;
  for (size_t rank = 0; rank < kWidth; ++rank) {
    proposals[rank] = as_proposal(top.ids[rank], weights[rank] / total);
  }
  return proposals;
}

// The votes on what follows one context.
class Tally {
 public:
  struct Candidate {
    uint32_t token;
    uint32_t votes;

    double score() const { return static_cast<double>(votes) * votes; }
  };

  Tally(const std::array<const Proposals*, kSources>& proposed, const Votes& votes) {
    for (size_t source = 0; source < kSources; ++source) {
      if (proposed[source] != nullptr) cast(*proposed[source], votes.by_source[source]);
    }
    sum_by_token();
  }

  const Candidate* begin() const { return candidates_.data(); }
  const Candidate* end() const { return begin() + count_; }

 private:
  void cast(const Proposals& proposals, uint32_t vote) {
    for (const uint32_t proposal : proposals) {
      const uint32_t votes = (proposal & kFullStrength) * vote;
      if (votes > 0) candidates_[count_++] = {proposal >> kStrengthBits, votes};
    }
  }

  void sum_by_token() {
    std::sort(candidates_.begin(), candidates_.begin() + count_,
              [](const Candidate& a, const Candidate& b) { return a.token < b.token; });
    size_t distinct = 0;
    for (size_t index = 0; index < count_; ++index) {
      const Candidate next = candidates_[index];
      if (distinct > 0 && candidates_[distinct - 1].token == next.token) {
        candidates_[distinct - 1].votes += next.votes;
      } else {
        candidates_[distinct++] = next;
      }
    }
    count_ = distinct;
  }

  std::array<Candidate, kSources * kWidth> candidates_{};
  size_t count_ = 0;
};

}  // namespace

Drafter::Drafter(NgramTable shipped, size_t rows)
    : sources_(std::move(shipped)), rows_(rows), contexts_(rows) {
  best_.reserve(rows + 1);
  level_.reserve(rows);
}

void Drafter::reset() {
  sources_.reset();
  text_ = {};
}

void Drafter::extend(int32_t token) {
  sources_.add_text(text_, token);
  text_ = after(text_, token);
}

void Drafter::learn(const Signature& signature, const Tensors& outputs, const Rows& rows,
                    const Ids& path) {
  sources_.start_step();
  for (size_t row = 0; row < rows.tokens.size(); ++row) {
    const Context& before = row == 0 ? text_ : contexts_[rows.parents[row]];
    contexts_[row] = after(before, rows.tokens[row]);
    sources_.add_prediction(contexts_[row], proposals_of(top_logits(signature, outputs, row)));
  }
  for (const int32_t row : path) extend(rows.tokens[row]);
}

void Drafter::draft(int32_t root, size_t room, Rows& rows) {
  best_.assign(1, {after(text_, root), 1, 0, kNoParent});
  found_ = 1;
  uint32_t first_of_level = 0;
  for (size_t levels = 1; levels < std::min(room, rows_) && first_of_level < found_; ++levels) {
    choose_level(first_of_level);
    first_of_level = found_;
    for (const Node& node : level_) add_children(node);
  }
  rows.tokens.clear();
  rows.parents.clear();
  for (const Node& node : best_) {
    rows.tokens.push_back(static_cast<int32_t>(node.context[0] - 1));
    rows.parents.push_back(row_of(node.parent));
  }
}

void Drafter::choose_level(uint32_t first_number) {
  // The children of a level's least likely nodes would seldom get a row.
  const size_t widest_level = std::max<size_t>(rows_ / 3, 2);
  level_.clear();
  for (const Node& node : best_) {
    if (node.number >= first_number && level_.size() < widest_level) level_.push_back(node);
  }
}

void Drafter::add_children(const Node& parent) {
  const Votes& votes = sources_.votes();
  const Tally tally(sources_.propose(parent.context), votes);
  double total = votes.unknown * votes.unknown;
  for (const Tally::Candidate& candidate : tally) total += candidate.score();
  for (const Tally::Candidate& candidate : tally) {
    const double chance = candidate.score() / total * parent.chance;
    if (best_.size() == rows_ && chance <= best_.back().chance) continue;
    // No child is likelier than its parent, so every node stays after its parent.
    const auto place = std::partition_point(
        best_.begin(), best_.end(), [chance](const Node& node) { return node.chance >= chance; });
    best_.insert(place, {after(parent.context, candidate.token), chance, found_++, parent.number});
    if (best_.size() > rows_) best_.pop_back();
  }
}

int32_t Drafter::row_of(uint32_t number) const {
  const auto found = std::find_if(best_.begin(), best_.end(),
                                  [number](const Node& node) { return node.number == number; });
  return found == best_.end() ? -1 : static_cast<int32_t>(found - best_.begin());
}

}  // namespace ane_llama
