#include "draft/evidence.h"

#include <algorithm>
#include <cmath>

namespace ane_llama {
namespace {

constexpr float kDraftTemperature = 0.6F;  // sharper than the model's own, as decoding usually is
constexpr float kLogitUnit =
    15;  // a logit's feature runs from -1, two of these below the best, to 1
constexpr float kDeepest = 8;
constexpr float kModelShare = 0.7F;  // of a chance, where the draft model has a forecast
constexpr float kMostLogOdds = 30;   // against the unknown
// Each prediction adds its probability to its token's interest, which loses a sixteenth each step.
constexpr unsigned kInterestShift = 22;  // from a strength's fourth power
constexpr uint32_t kFadingShare = 16;
constexpr float kFullInterest = 1 << 14;

std::array<float, kWidth> chances_of(const Top& top) {
  std::array<float, kWidth> chances{};
  float total = 0;
  for (size_t rank = 0; rank < kWidth; ++rank) {
    chances[rank] = std::exp((top.logits[rank] - top.logits[0]) / kDraftTemperature);
    total += chances[rank];
  }
  for (float& chance : chances) chance /= total;
  return chances;
}

Proposals proposals_of(const Top& top) {
  const std::array<float, kWidth> chances = chances_of(top);
  Proposals proposals;
  for (size_t rank = 0; rank < kWidth; ++rank) {
    proposals[rank] = as_proposal(top.ids[rank], chances[rank]);
  }
  return proposals;
}

float share_of_full(uint32_t proposal) {
  return static_cast<float>(proposal & kFullStrength) * (1.0F / kFullStrength);
}

WIDE_VECTORS void fade(uint32_t* interest, size_t size) {
  for (size_t id = 0; id < size; ++id) {
    interest[id] -= (interest[id] + kFadingShare - 1) / kFadingShare;
  }
}

}  // namespace

Context after(const Context& context, uint32_t token) {
  return {token + 1, context[0], context[1], context[2], context[3]};
}

Evidence::Evidence(const Signature& signature, NgramTable shipped)
    : signature_(signature),
      sources_(std::move(shipped)),
      places_(signature.seq_length),
      busy_ids_(signature),
      contexts_(signature.seq_length),
      tops_(signature.seq_length),
      proposals_(signature.seq_length) {
  candidates_.reserve((kSources + 1) * kWidth);
}

void Evidence::reset() {
  sources_.reset();
  copies_.reset();
  busy_ids_.reset();
  text_ = {};
  interest_.assign(signature_.vocab_size, 0);
}

void Evidence::add_to_context(int32_t token) {
  sources_.add_text(text_, token);
  text_ = after(text_, token);
}

void Evidence::extend(int32_t token) {
  add_to_context(token);
  copies_.add(token);
  busy_ids_.mark(token);
}

void Evidence::read_tops(const Tensors& outputs, size_t rows, const Ids& path) {
  for (const int32_t row : path) {
    tops_[row] = top_logits(signature_, outputs, row, row, busy_ids_.all());
    for (const int32_t id : tops_[row].ids) busy_ids_.mark(id);
  }
  const std::vector<LogitSpan>& busy = busy_ids_.take_spans();
  for (size_t row = 0; row < rows; ++row) {
    const bool is_kept = std::binary_search(path.begin(), path.end(), static_cast<int32_t>(row));
    const size_t next_row = std::min(row + 1, rows - 1);
    if (!is_kept) tops_[row] = top_logits(signature_, outputs, row, next_row, busy);
  }
}

void Evidence::learn(const Tensors& outputs, const Rows& rows, const Ids& path) {
  outputs_ = &outputs;
  root_row_ = path.back();
  read_tops(outputs, rows.tokens.size(), path);
  best_logit_ = tops_[root_row_].logits[0];
  sources_.start_step();
  fade(interest_.data(), interest_.size());
  for (size_t row = 0; row < rows.tokens.size(); ++row) {
    const Context& before = row == 0 ? text_ : contexts_[rows.parents[row]];
    contexts_[row] = after(before, rows.tokens[row]);
    proposals_[row] = proposals_of(tops_[row]);
    sources_.add_prediction(contexts_[row], proposals_[row]);
    for (const uint32_t proposal : proposals_[row]) {
      const uint32_t square = (proposal & kFullStrength) * (proposal & kFullStrength);
      interest_[proposal >> kStrengthBits] += square * square >> kInterestShift;
    }
  }
  places_.learn(rows, proposals_, path.size());
  for (const int32_t row : path) {
    add_to_context(rows.tokens[row]);
    copies_.follow(rows.tokens[row]);
  }
}

Candidate& Evidence::candidate_for(uint32_t token) {
  constexpr uint32_t kSpread = 0x9E3779B9;  // Fibonacci hashing's multiplier
  size_t slot = token * kSpread >> (32 - kCandidateSlotBits);
  for (; slots_[slot] != 0; slot = (slot + 1) % slots_.size()) {
    Candidate& held = candidates_[slots_[slot] - 1];
    if (held.token == token) return held;
  }
  candidates_.push_back({{}, token});
  slots_[slot] = static_cast<uint8_t>(candidates_.size());
  return candidates_.back();
}

Units Evidence::gather(const Context& context, const Copied& copied, size_t depth) {
  const Scorer& scorer = sources_.scorer();
  std::array<const Proposals*, kSources> proposed{};
  size_t count = 0;
  for (const Proposals* matched : sources_.propose(context)) proposed[count++] = matched;
  for (size_t place = 0; place < kPlaceSources; ++place)
    proposed[count++] = places_.propose(depth, place);
  for (const Proposals& copy : copied) proposed[count++] = &copy;
  candidates_.clear();
  slots_.fill(0);
  Units of_node = scorer.bias;
  for (size_t source = 0; source < kSources; ++source) {
    const Proposals* proposals = proposed[source];
    if (proposals == nullptr) continue;
    of_node.add(scorer.node[source], share_of_full(proposals->front()));
    for (const uint32_t proposal : *proposals) {
      if ((proposal & kFullStrength) == 0) continue;
      Candidate& candidate = candidate_for(proposal >> kStrengthBits);
      candidate.units.add(scorer.candidate[source], share_of_full(proposal));
    }
  }
  return of_node;
}

void Evidence::add_traits(Candidate& candidate, const Context& context, size_t depth) const {
  const auto add = [&](CandidateFeature feature, float value) {
    candidate.units.add(sources_.scorer().candidate[feature], value);
  };
  const float below_best =
      logit_of(signature_, *outputs_, root_row_, candidate.token) - best_logit_;
  add(depth == 0 ? kLogitUnderRoot : kLogitFurtherDown,
      std::max(below_best / kLogitUnit + 1, -1.0F));
  const float interest = static_cast<float>(interest_[candidate.token]) / kFullInterest;
  add(kInterest, std::sqrt(std::sqrt(interest)));
  const uint32_t own = candidate.token + 1;
  if (context[0] == own) add(kRepeatsLast, 1);
  if (context[1] == own) add(kRepeatsSecondLast, 1);
  if (context[2] == own || context[3] == own || context[4] == own) add(kRepeatsEarlier, 1);
}

// A long copy has a share of the chances, whatever the scorer says.
void Evidence::trust_copy(uint32_t proposal) {
  if ((proposal & kFullStrength) == 0) return;
  const float root = share_of_full(proposal) * copies_.hit_rate();
  const float trust = root * root * root * root;
  for (Candidate& candidate : candidates_) candidate.chance *= 1 - trust;
  candidate_for(proposal >> kStrengthBits).chance += trust;
}

void Evidence::blend(const Top& forecast) {
  for (Candidate& candidate : candidates_) candidate.chance *= 1 - kModelShare;
  const std::array<float, kWidth> chances = chances_of(forecast);
  for (size_t rank = 0; rank < kWidth; ++rank) {
    const auto token = static_cast<uint32_t>(forecast.ids[rank]);
    // The draft model may have spare ids that this one lacks.
    if (token < signature_.vocab_size) candidate_for(token).chance += kModelShare * chances[rank];
  }
}

WIDE_VECTORS const std::vector<Candidate>& Evidence::candidates(const Context& context,
                                                                const Alignment& alignment,
                                                                size_t depth, const Top* forecast) {
  const Scorer& scorer = sources_.scorer();
  const Copied copied = copies_.propose(alignment);
  Units of_node = gather(context, copied, depth);
  of_node.add(scorer.node[kHitRate], copies_.hit_rate());
  of_node.add(scorer.node[kIsRoot], static_cast<float>(depth == 0));
  of_node.add(scorer.node[kDepth], std::min(static_cast<float>(depth) / kDeepest, 1.0F));

  const float of_unknown = scorer.score(scorer.unknown, of_node);
  float total = 1;
  for (Candidate& candidate : candidates_) {
    add_traits(candidate, context, depth);
    const float log_odds = scorer.score(candidate.units, of_node) - of_unknown;
    candidate.chance = std::exp(std::min(log_odds, kMostLogOdds));
    total += candidate.chance;
  }
  for (Candidate& candidate : candidates_) candidate.chance /= total;
  trust_copy(copied.front().front());
  if (forecast != nullptr) blend(*forecast);
  return candidates_;
}

}  // namespace ane_llama
