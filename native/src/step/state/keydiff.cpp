#include "step/state/keydiff.h"

#include <cmath>
#include <limits>
#include <numeric>

namespace ane_llama {
namespace {

constexpr size_t kAssumedReach = 2048;

size_t batch_of(size_t free_slots) {
  constexpr size_t kBatches = 8;
  constexpr size_t kMinBatch = 32;
  return std::max({free_slots / kBatches, std::min(free_slots / 2, kMinBatch), size_t{1}});
}

}  // namespace

KeyDiff::KeyDiff(const CacheGroup& group, size_t sink_count, size_t head_dim)
    : Policy(group, sink_count),
      group_(group),
      span_(std::max(reach == 0 ? kAssumedReach : reach, size)),
      batch_(batch_of(size - n_sinks)),
      order_(size),
      scores_(size),
      sum_(head_dim),
      no_offset_(head_dim) {}

size_t KeyDiff::evicted(size_t length) const {
  return length < size ? 0 : ((length - size) / batch_ + 1) * batch_;
}

size_t KeyDiff::sink_shift(size_t length) const {
  return std::max(size + evicted(length), span_) - span_;
}

// In double, so that every runner ranks alike.
template <class T>
void KeyDiff::score(const T* keys, const double* offset) {
  const size_t width = sum_.size();
  const auto key = [=](size_t slot, size_t i) {
    return static_cast<float>(keys[slot * width + i]) + offset[i];
  };
  std::fill(sum_.begin(), sum_.end(), 0);
  for (size_t slot = n_sinks; slot < size; ++slot) {
    double squares = 0;
    for (size_t i = 0; i < width; ++i) squares += key(slot, i) * key(slot, i);
    scores_[slot] = 1 / std::max(std::sqrt(squares), 1e-30);
    for (size_t i = 0; i < width; ++i) sum_[i] += key(slot, i) * scores_[slot];
  }
  for (size_t slot = n_sinks; slot < size; ++slot) {
    double product = 0;
    for (size_t i = 0; i < width; ++i) product += key(slot, i) * sum_[i];
    scores_[slot] *= product;
    if (std::isnan(scores_[slot])) scores_[slot] = 0;  // it would break the sort
  }
}

// Lists the kept slots, in their order, and then the evicted ones.
void KeyDiff::rank(const int32_t* positions, size_t oldest) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (size_t slot = n_sinks; slot < size; ++slot) {
    if (slot >= size - sure_window()) scores_[slot] = -kInfinity;
    if (static_cast<size_t>(positions[slot]) < oldest) scores_[slot] = kInfinity;
  }
  const auto stays_longer = [this](size_t a, size_t b) {
    return std::pair(scores_[a], a) < std::pair(scores_[b], b);
  };
  size_t* order = order_.data();
  std::iota(order, order + size, 0);
  std::nth_element(order + n_sinks, order + size - batch_, order + size, stays_longer);
  std::sort(order + n_sinks, order + size - batch_);
}

void KeyDiff::after_commit(Store& store, UndoLog& log, size_t length) {
  if (evicted(length) == evicted(length - 1)) return;
  for (size_t layer = 0; layer < store.layers; ++layer) {
    const std::vector<double>& offsets = group_.states[layer].key_offset;
    for (size_t head = 0; head < store.heads; ++head) {
      const double* offset = offsets.empty() ? no_offset_.data() : &offsets[head * store.head_dim];
      typed(store.half, store.at(layer, kKeys, head, 0),
            [&](const auto* keys) { score(keys, offset); });
      rank(store.positions(layer, head), sink_shift(length) + n_sinks);
      store.reorder(layer, head, n_sinks, size, order_.data());
    }
  }
  for (size_t slot = size - batch_; slot < size; ++slot) store.take(slot, log.push());
  store.clear(size - batch_, size);
}

void KeyDiff::bring_back(Store& store, UndoLog& log, size_t count) {
  size_t* order = order_.data();
  for (; count > 0; count -= batch_) {
    for (size_t slot = size - batch_; slot < size; ++slot) store.put(slot, log.pop());
    for (size_t layer = 0; layer < store.layers; ++layer) {
      for (size_t head = 0; head < store.heads; ++head) {
        const int32_t* positions = store.positions(layer, head);
        std::iota(order, order + size, 0);
        std::sort(order + n_sinks, order + size,
                  [positions](size_t a, size_t b) { return positions[a] < positions[b]; });
        store.reorder(layer, head, n_sinks, size, order);
      }
    }
  }
}

}  // namespace ane_llama
