#include "step/keydiff.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "step/values.h"

namespace ane_llama {

KeyDiff::KeyDiff(const Signature& signature)
    : signature_(signature),
      reach_(signature.trained_length == 0 ? 2048 : signature.trained_length),
      origins_(signature.n_layers * signature.n_kv_heads * signature.cache_size),
      order_(signature.cache_size),
      scores_(signature.cache_size),
      mean_(signature.head_dim) {
  if (signature.sliding_window > 0) reach_ = std::min(reach_, signature.sliding_window);
  reach_ = std::max(reach_, signature.cache_size);
}

void KeyDiff::set_sinks(size_t n_sinks) {
  const size_t free = signature_.cache_size - n_sinks;
  n_sinks_ = n_sinks;
  batch_ = std::max({free / 8, std::min<size_t>(free / 2, 32), size_t{1}});
}

size_t KeyDiff::dropped(size_t length) const {
  return length < signature_.cache_size ? 0
                                        : ((length - signature_.cache_size) / batch_ + 1) * batch_;
}

size_t KeyDiff::sink_shift(size_t length) const {
  return std::max(signature_.cache_size + dropped(length), reach_) - reach_;
}

template <class T>
void KeyDiff::score(const T* keys) {
  const size_t slots = signature_.cache_size, width = signature_.head_dim;
  const auto widened = [keys, width](size_t slot, size_t i) -> double {
    return static_cast<float>(keys[slot * width + i]);
  };
  std::fill(mean_.begin(), mean_.end(), 0);
  for (size_t slot = n_sinks_; slot < slots; ++slot) {
    double squares = 0;
    for (size_t i = 0; i < width; ++i) squares += widened(slot, i) * widened(slot, i);
    scores_[slot] = 1 / std::max(std::sqrt(squares), 1e-30);
    for (size_t i = 0; i < width; ++i) mean_[i] += widened(slot, i) * scores_[slot];
  }
  for (size_t slot = n_sinks_; slot < slots; ++slot) {
    double product = 0;
    for (size_t i = 0; i < width; ++i) product += widened(slot, i) * mean_[i];
    scores_[slot] = std::isnan(product * scores_[slot])
                        ? 0
                        : product * scores_[slot];  // a NaN would break the sort
  }
}

template <class T>
void KeyDiff::compact(T* slots, size_t width) const {
  const size_t kept = signature_.cache_size - batch_;
  for (size_t slot = n_sinks_; slot < kept; ++slot) {
    if (order_[slot] != slot)
      std::copy_n(slots + order_[slot] * width, width, slots + slot * width);
  }
  std::fill_n(slots + kept * width, batch_ * width, T{});
}

void KeyDiff::thin(char* cache, size_t length) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const size_t slots = signature_.cache_size, kept = slots - batch_,
               per_layer = signature_.n_kv_heads;
  const size_t bytes = signature_.head_dim * signature_.value_bytes(),
               fresh = length == slots ? slots : batch_;
  const size_t horizon =
      sink_shift(length) + n_sinks_;  // further back than this, the model has learnt nothing
  const auto sooner = [this](size_t a, size_t b) {
    return std::pair(scores_[a], a) < std::pair(scores_[b], b);
  };
  for (size_t head = 0; head < signature_.n_layers * per_layer; ++head) {
    char* keys = cache + (head + head / per_layer * per_layer) * slots * bytes;
    size_t *origins = &origins_[head * slots], *order = order_.data();
    std::iota(origins + slots - fresh, origins + slots, length - fresh);
    typed(signature_.half, keys, [this](const auto* values) { score(values); });
    for (size_t slot = n_sinks_; slot < slots; ++slot) {
      if (slot >= slots - (slots - n_sinks_) / 4) scores_[slot] = -kInfinity;
      if (origins[slot] < horizon) scores_[slot] = kInfinity;
      order[slot] = slot;
    }
    std::nth_element(order + n_sinks_, order + kept, order + slots, sooner);
    std::sort(order + n_sinks_, order + kept);
    compact(keys, bytes);
    compact(keys + per_layer * slots * bytes, bytes);
    compact(origins, 1);
  }
}

}  // namespace ane_llama
