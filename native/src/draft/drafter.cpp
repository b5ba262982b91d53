#include "draft/drafter.h"

#include <algorithm>
#include <cmath>

namespace ane_llama {
namespace {

constexpr std::array<uint32_t, Guesses::kSources> kVotes = {
    183, 137, 75, 21, 107, 102, 86, 44, 85, 49, 42, 8, 35, 33, 31, 119, 56, 43, 37, 23, 38};
constexpr double kUnknown = 25500.0 * 25500.0;
constexpr float kTemperature = 0.6F;  // sharper than the model's own, as decoding usually is

Context after(const Context& context, uint32_t token) {
  return {token + 1, context[0], context[1], context[2], context[3]};
}

Guess guess_of(const Top& top) {
  std::array<float, kWidth> weights{};
  float total = 0;
  for (size_t i = 0; i < kWidth; ++i)
    total += weights[i] = std::exp((top.logits[i] - top.logits[0]) / kTemperature);
  Guess guess;
  for (size_t i = 0; i < kWidth; ++i) guess[i] = packed(top.ids[i], weights[i] / total);
  return guess;
}

}  // namespace

Drafter::Drafter(NgramTable shipped, size_t rows)
    : guesses_(std::move(shipped)), rows_(rows), contexts_(rows) {
  best_.reserve(rows + 1);
  growing_.reserve(rows);
}

void Drafter::reset() {
  guesses_.reset();
  text_ = {};
}

void Drafter::extend(int32_t token) {
  guesses_.add_text(text_, token);
  text_ = after(text_, token);
}

void Drafter::learn(const Signature& signature, const Tensors& outputs, const Rows& rows,
                    const Ids& path) {
  guesses_.start_step();
  for (size_t row = 0; row < rows.tokens.size(); ++row) {
    contexts_[row] = after(row == 0 ? text_ : contexts_[rows.parents[row]], rows.tokens[row]);
    guesses_.add_prediction(contexts_[row], guess_of(top_logits(signature, outputs, row)));
  }
  for (const int32_t row : path) extend(rows.tokens[row]);
}

void Drafter::add_children(const Node& parent) {
  std::array<uint64_t, Guesses::kSources * kWidth> cast{};  // each a token above its votes
  size_t count = 0, tokens = 0;
  const auto sources = guesses_.find(parent.context);
  for (size_t source = 0; source < sources.size(); ++source) {
    for (const uint32_t guess : sources[source] == nullptr ? Guess() : *sources[source]) {
      if (guess % 256 > 0)
        cast[count++] = uint64_t{guess / 256} << 32U | uint64_t{guess % 256} * kVotes[source];
    }
  }
  std::sort(cast.begin(), cast.begin() + count);
  for (size_t i = 0; i < count; ++i) {
    const bool repeats = tokens > 0 && cast[tokens - 1] >> 32U == cast[i] >> 32U;
    repeats ? cast[tokens - 1] += static_cast<uint32_t>(cast[i]) : cast[tokens++] = cast[i];
  }
  const auto score = [&cast](size_t i) { return std::pow(static_cast<uint32_t>(cast[i]), 2); };
  double total = kUnknown;
  for (size_t i = 0; i < tokens; ++i) total += score(i);
  for (size_t i = 0; i < tokens; ++i) {
    const double chance = score(i) / total * parent.chance;
    if (best_.size() == rows_ && chance <= best_.back().chance) continue;
    // No child is likelier than its parent, so every node stays after its parent.
    const auto place = std::partition_point(
        best_.begin(), best_.end(), [chance](const Node& node) { return node.chance >= chance; });
    best_.insert(place, {after(parent.context, cast[i] >> 32U), chance, found_++, parent.number});
    if (best_.size() > rows_) best_.pop_back();
  }
}

void Drafter::draft(int32_t root, size_t room, Rows& rows) {
  best_.assign(1, {after(text_, root), 1, 0, UINT32_MAX});
  found_ = 1;
  for (uint32_t level = 1, start = 0; level < std::min(room, rows_) && start < found_; ++level) {
    growing_.clear();
    for (const Node& node : best_) {
      // The children of a level's least likely nodes would seldom get a row.
      if (node.number >= start && growing_.size() < std::max<size_t>(rows_ / 3, 2))
        growing_.push_back(node);
    }
    start = found_;
    for (const Node& node : growing_) add_children(node);
  }
  rows.tokens.clear();
  rows.parents.clear();
  for (const Node& node : best_) {
    const auto parent = std::find_if(best_.begin(), best_.end(), [&node](const Node& other) {
      return other.number == node.parent;
    });
    rows.tokens.push_back(static_cast<int32_t>(node.context[0] - 1));
    rows.parents.push_back(parent == best_.end() ? -1
                                                 : static_cast<int32_t>(parent - best_.begin()));
  }
}

}  // namespace ane_llama
