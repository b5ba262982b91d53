#include "text/bpe.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <tuple>

namespace ane_llama {

void Spellings::assign(std::vector<std::string> by_id) {
  by_id_ = std::move(by_id);
  ids_.reserve(by_id_.size());
  for (int32_t id = 0; id < size(); ++id) {
    if (!by_id_[id].empty()) ids_[by_id_[id]] = id;
  }
}

int32_t Spellings::find(std::string_view spelling) const {
  const auto found = ids_.find(spelling);
  return found == ids_.end() ? kNoId : found->second;
}

void merge_pairs(Ids symbols, const std::function<Merge(int32_t, int32_t)>& merge_of, Ids& ids) {
  const auto end = static_cast<int32_t>(symbols.size());
  // A linked list of the places that still hold a symbol.
  Ids next(end);
  Ids previous(end + 1);
  std::iota(next.begin(), next.end(), 1);
  std::iota(previous.begin(), previous.end(), -1);
  // Rank, place, the pair as it was then, and what it becomes.
  using Candidate = std::tuple<int32_t, int32_t, int32_t, int32_t, int32_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto offer = [&](int32_t place) {
    if (place < 0 || next[place] == end) return;
    const Merge merge = merge_of(symbols[place], symbols[next[place]]);
    if (merge.id != kNoId) {
      queue.emplace(merge.rank, place, symbols[place], symbols[next[place]], merge.id);
    }
  };
  for (int32_t place = 0; place < end; ++place) offer(place);
  while (!queue.empty()) {
    const auto [rank, place, left, right, joined] = queue.top();
    queue.pop();
    const bool stale =
        symbols[place] != left || next[place] == end || symbols[next[place]] != right;
    if (stale) continue;
    symbols[place] = joined;
    symbols[next[place]] = kNoId;
    next[place] = next[next[place]];
    previous[next[place]] = place;
    offer(previous[place]);
    offer(place);
  }
  std::copy_if(symbols.begin(), symbols.end(), std::back_inserter(ids),
               [](int32_t id) { return id != kNoId; });
}

}  // namespace ane_llama
