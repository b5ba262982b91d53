#include "draft/drafter.h"

#include <algorithm>

namespace ane_llama {
namespace {

constexpr uint32_t kNoParent = UINT32_MAX;
// A tree that is expected to give more, as in a copy, needs no forecast.
constexpr double kEnoughTokens = 8;
constexpr size_t kTile =
    4;  // rows that a CPU's kernels compute at once, so that fewer take as long

// The children of a level's least likely nodes would seldom get a row.
size_t widest_level(size_t rows) { return std::max<size_t>(rows / 3, 2); }

}  // namespace

Drafter::Drafter(const Signature& signature, NgramTable shipped)
    : evidence_(signature, std::move(shipped)),
      rows_(signature.seq_length),
      row_cost_(signature.row_cost),
      alignments_(widest_level(rows_)),
      alignments_above_(alignments_) {
  best_.reserve(rows_ + 1);
  forecasts_.reserve(rows_);
  level_.reserve(widest_level(rows_));
}

void Drafter::draft(int32_t root, size_t room, Rows& rows) {
  forecasts_.clear();
  grow(root, room, rows);
  if (!model_ || std::min(room, rows_) == 1 || expected_tokens(0, rows_) >= kEnoughTokens) return;
  for (const Top& top : model_->forecast(rows))
    forecasts_.emplace_back(best_[forecasts_.size()], top);
  grow(root, room, rows);
}

double Drafter::expected_tokens(size_t start, size_t end) const {
  double sum = 0;
  for (size_t row = start; row < std::min(end, best_.size()); ++row) sum += best_[row].chance;
  return sum;
}

const Top* Drafter::forecast_for(const Node& node) const {
  for (const auto& [seen, top] : forecasts_) {
    if (seen.depth == node.depth && seen.context == node.context) return &top;
  }
  return nullptr;
}

void Drafter::grow(int32_t root, size_t room, Rows& rows) {
  best_.assign(1, {after(evidence_.text(), root), 1, 0, 0, kNoParent, 0});
  alignments_.front() = evidence_.copies().scores();
  found_ = 1;
  uint32_t first_of_level = 0;
  for (size_t depth = 0; depth + 1 < std::min(room, rows_) && first_of_level < found_; ++depth) {
    choose_level(first_of_level);
    first_of_level = found_;
    for (uint32_t index = 0; index < level_.size(); ++index) add_children(index);
  }
  keep_paying_tiles();
  rows.tokens.clear();
  rows.parents.clear();
  for (const Node& node : best_) {
    rows.tokens.push_back(node.token());
    rows.parents.push_back(row_of(node.parent));
  }
}

void Drafter::choose_level(uint32_t first_number) {
  level_.clear();
  std::swap(alignments_, alignments_above_);
  for (const Node& node : best_) {
    if (node.number >= first_number && level_.size() < widest_level(rows_)) level_.push_back(node);
  }
}

void Drafter::add_children(uint32_t index) {
  const auto to_beat = [this] {
    return best_.size() == rows_ ? best_.back().chance : row_cost_ / kTile;
  };
  const Node& parent = level_[index];
  if (parent.chance <= to_beat()) return;
  Alignment& alignment = alignments_[index];
  evidence_.copies().after(alignments_above_[parent.above], parent.token(), alignment);
  for (const Candidate& candidate :
       evidence_.candidates(parent.context, alignment, parent.depth, forecast_for(parent))) {
    const double chance = candidate.chance * parent.chance;
    if (!(chance > to_beat())) continue;  // a damaged scorer can give a NaN
    // No child is likelier than its parent, so every node stays after its parent.
    const auto place = std::partition_point(
        best_.begin(), best_.end(), [chance](const Node& node) { return node.chance >= chance; });
    const Context context = after(parent.context, candidate.token);
    best_.insert(place, {context, chance, parent.depth + 1, found_++, parent.number, index});
    if (best_.size() > rows_) best_.pop_back();
  }
}

// The first, and those that are expected to give more tokens than they cost.
void Drafter::keep_paying_tiles() {
  for (size_t start = kTile; start < best_.size(); start += kTile) {
    if (expected_tokens(start, start + kTile) <= kTile * row_cost_) best_.resize(start);
  }
}

int32_t Drafter::row_of(uint32_t number) const {
  const auto found = std::find_if(best_.begin(), best_.end(),
                                  [number](const Node& node) { return node.number == number; });
  return found == best_.end() ? -1 : static_cast<int32_t>(found - best_.begin());
}

}  // namespace ane_llama
