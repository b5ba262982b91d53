#include "step/waypoints.h"

#include <algorithm>

namespace ane_llama {
namespace {

constexpr size_t kMostWaypoints = 5;  // a recurrent state takes tens of megabytes
constexpr size_t kPromptTail = 8;     // tokens that a template may rewrite in the next turn

}  // namespace

size_t Waypoints::reachable(size_t limit, size_t position) const {
  if (states_.empty() || limit == position) return limit;
  const auto later = taken_.upper_bound(limit);
  return later == taken_.begin() ? 0 : std::prev(later)->first;
}

void Waypoints::go_back(size_t position) {
  for (size_t index = 0; index < states_.size(); ++index) {
    states_[index]->restore(taken_.at(position)[index]);
  }
  taken_.erase(taken_.upper_bound(position), taken_.end());
}

void Waypoints::plan(size_t length, size_t shared, size_t reused, size_t spacing) {
  wanted_.assign(1, std::max(length - std::min(length, kPromptTail), reused));
  if (shared > reused) wanted_.push_back(shared);
  const size_t end = wanted_.front();
  for (size_t count = 1; count < kMostWaypoints - 1 && count * spacing <= end; ++count) {
    wanted_.push_back(end - count * spacing);
  }
}

void Waypoints::before_commit(size_t start, size_t count, size_t system_end) {
  const auto is_in_step = [=](size_t wanted) { return start <= wanted && wanted < start + count; };
  if (start != system_end && std::none_of(wanted_.begin(), wanted_.end(), is_in_step)) return;
  take(start, system_end);
}

void Waypoints::take(size_t start, size_t system_end) {
  if (states_.empty() || start == 0 || taken_.count(start) != 0) return;
  for (const GroupState* state : states_) taken_[start].push_back(state->snapshot());
  if (taken_.size() <= kMostWaypoints) return;
  const auto second = std::next(taken_.begin());
  taken_.erase(second->first == system_end ? std::next(second) : second);
}

void Waypoints::replace(Taken taken) {
  taken_ = std::move(taken);
  wanted_.clear();
}

}  // namespace ane_llama
