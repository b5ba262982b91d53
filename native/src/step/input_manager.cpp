#include "step/input_manager.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace ane_llama {
namespace {

constexpr int32_t kEmpty = -1;
constexpr float kMasked = -30000;

size_t sink_stride(const Signature& signature) {
  if (signature.trained_length == 0) return 256;
  return std::clamp<size_t>(
      signature.trained_length - std::min(signature.cache_size, signature.trained_length), 32,
      1024);
}

}  // namespace

InputManager::InputManager(const Signature& signature)
    : signature_(signature),
      heads_(2 * signature.n_layers * signature.n_kv_heads),
      head_bytes_(signature.head_dim * signature.value_bytes()),
      stride_(sink_stride(signature)),
      slot_positions_(signature.cache_size, kEmpty),
      row_positions_(signature.seq_length),
      tokens_(signature.seq_length * sizeof(int32_t)),
      cos_(signature.seq_length * head_bytes_),
      sin_(signature.seq_length * head_bytes_),
      mask_(signature.seq_length * (signature.cache_size + signature.seq_length) *
            signature.value_bytes()),
      cache_(heads_ * signature.cache_size * head_bytes_),
      history_(heads_ * kHistory * head_bytes_),
      inputs_{tokens_.data(), cos_.data(), sin_.data(), mask_.data()} {
  for (size_t head = 0; head < heads_; head += signature.n_kv_heads)
    inputs_.push_back(cached(head, 0));
}

char* InputManager::cached(size_t head, size_t slot) const {
  return cache_.data() + (head * signature_.cache_size + slot) * head_bytes_;
}

// What the token at `position` replaced.
char* InputManager::evicted(size_t head, size_t position) const {
  return history_.data() + (position % kHistory * heads_ + head) * head_bytes_;
}

size_t InputManager::slot_of(size_t position) const {
  if (keydiff_) return position - keydiff_->dropped(position);
  return position < n_sinks_
             ? position
             : n_sinks_ + (position - n_sinks_) % (signature_.cache_size - n_sinks_);
}

size_t InputManager::sink_shift() const {
  if (keydiff_) return keydiff_->sink_shift(ids_.size());
  return n_sinks_ == 0
             ? 0
             : (ids_.size() - std::min(signature_.cache_size, ids_.size())) / stride_ * stride_;
}

size_t InputManager::room() const {
  if (keydiff_)
    return std::min(signature_.seq_length, signature_.cache_size - slot_of(ids_.size()));
  if (n_sinks_ == 0) return signature_.seq_length;
  return std::min(signature_.seq_length,
                  signature_.cache_size + sink_shift() + stride_ - ids_.size());
}

size_t InputManager::reuse(const Ids& ids, size_t n_sinks, bool keydiff) {
  const size_t slots = signature_.cache_size;
  size_t length =
      std::mismatch(ids_.begin(), ids_.end(), ids.begin(), ids.end() - 1).first - ids_.begin();
  // These make no difference until the cache is full.
  if (n_sinks != n_sinks_ || keydiff != keydiff_.has_value())
    length = std::min(length, keydiff || keydiff_ ? slots - 1 : slots);
  if (!can_go_back(length)) length = 0;
  go_back(length);
  n_sinks_ = n_sinks;
  if (keydiff) {
    if (!keydiff_) keydiff_.emplace(signature_);
    keydiff_->set_sinks(n_sinks);
  } else {
    keydiff_.reset();
  }
  sink_keys_.reserve(heads_ / 2 * n_sinks * signature_.head_dim);
  return length;
}

bool InputManager::can_go_back(size_t length) const {
  if (keydiff_) return keydiff_->dropped(length) == keydiff_->dropped(ids_.size());
  return ids_.size() <= std::max(length, signature_.cache_size) + n_evicted_;
}

void InputManager::go_back(size_t length) {
  const size_t slots = signature_.cache_size, held = ids_.size(), shift = sink_shift();
  for (size_t position = held; !keydiff_ && length > 0 && position-- > std::max(length, slots);
       --n_evicted_) {
    const size_t slot = slot_of(position);
    for (size_t head = 0; head < heads_; ++head)
      std::memcpy(cached(head, slot), evicted(head, position), head_bytes_);
    slot_positions_[slot] = static_cast<int32_t>(position - (slots - n_sinks_));
  }
  ids_.resize(length);
  if (length == 0) n_evicted_ = 0;
  if (sink_shift() != shift) move_sinks();
  if (sink_shift() == 0) sink_keys_.clear();
  for (size_t slot = keydiff_ ? slot_of(length) : length; slot < std::min(held, slots); ++slot) {
    for (size_t head = 0; head < heads_; ++head)
      std::memset(cached(head, slot), 0, head_bytes_);  // a mask hides no NaN
    slot_positions_[slot] = kEmpty;
  }
}

template <class T>
void InputManager::fill_row(const Rows& rows, size_t row, T* mask) {
  const size_t slots = signature_.cache_size, width = signature_.head_dim, half = width / 2;
  const int32_t position = row_positions_[row], sinks = static_cast<int32_t>(n_sinks_);
  const int32_t oldest = position - static_cast<int32_t>(slots - n_sinks_);
  T* cos = reinterpret_cast<T*>(cos_.data()) + row * width;
  T* sin = reinterpret_cast<T*>(sin_.data()) + row * width;
  for (size_t i = 0; i < half; ++i) {
    const double angle = position * signature_.frequencies[i];
    const auto sine = static_cast<float>(std::sin(angle) * signature_.amplitude);
    cos[i] = cos[i + half] = static_cast<float>(std::cos(angle) * signature_.amplitude);
    sin[i] = -sine;
    sin[i + half] = sine;
  }
  const T seen = 0.0F, hidden = kMasked;
  const auto value = [=](int32_t held) {
    return held != kEmpty && (held >= oldest || held < sinks) ? seen : hidden;
  };
  std::transform(slot_positions_.begin(), slot_positions_.end(), mask, value);
  std::fill_n(mask + slots, signature_.seq_length, hidden);
  for (auto above = static_cast<int32_t>(row); above >= 0; above = rows.parents[above]) {
    mask[slots + above] = value(row_positions_[above]);
  }
}

const Tensors& InputManager::prepare(const Rows& rows) {
  const size_t mask_bytes =
      (signature_.cache_size + signature_.seq_length) * signature_.value_bytes();
  auto* tokens = reinterpret_cast<int32_t*>(tokens_.data());
  for (size_t row = 0; row < signature_.seq_length; ++row) {
    char* mask = mask_.data() + row * mask_bytes;
    if (row < rows.tokens.size()) {
      tokens[row] = rows.tokens[row];
      row_positions_[row] =
          row == 0 ? static_cast<int32_t>(ids_.size()) : row_positions_[rows.parents[row]] + 1;
      typed(signature_.half, mask, [&](auto* values) { fill_row(rows, row, values); });
    } else {  // padding repeats row 0, so it computes nothing that could overflow on its own
      tokens[row] = tokens[0];
      row_positions_[row] = row_positions_[0];
      std::memcpy(mask, mask_.data(), mask_bytes);
      for (const Buffer* table : {&cos_, &sin_})
        std::memcpy(table->data() + row * head_bytes_, table->data(), head_bytes_);
    }
  }
  return inputs_;
}

void InputManager::commit(const Tensors& outputs, const Ids& path) {
  const size_t shift = sink_shift(), per_layer = signature_.n_kv_heads;
  for (const int32_t row : path) {
    const size_t position = ids_.size(), slot = slot_of(position);
    const bool evicts = !keydiff_ && position >= signature_.cache_size;
    ids_.push_back(reinterpret_cast<const int32_t*>(tokens_.data())[row]);
    for (size_t head = 0; head < heads_; ++head) {
      const auto* fresh =
          static_cast<const char*>(outputs[signature_.logit_parts.size() + head / per_layer]);
      if (evicts) std::memcpy(evicted(head, position), cached(head, slot), head_bytes_);
      std::memcpy(cached(head, slot),
                  fresh + (head % per_layer * signature_.seq_length + row) * head_bytes_,
                  head_bytes_);
    }
    slot_positions_[slot] = static_cast<int32_t>(position);
    if (evicts) n_evicted_ = std::min(n_evicted_ + 1, kHistory);
  }
  if (sink_shift() != shift) move_sinks();
  thin();
}

void InputManager::thin() {
  const size_t length = ids_.size(), end = slot_of(length);
  if (!keydiff_ || end > slot_of(length - 1)) return;
  keydiff_->thin(cache_.data(), length);
  // As the latest tokens, which is all that the mask needs to show them.
  for (size_t slot = n_sinks_; slot < signature_.cache_size; ++slot) {
    slot_positions_[slot] = slot < end ? static_cast<int32_t>(slot + length - end) : kEmpty;
  }
}

void InputManager::move_sinks() {
  const size_t width = signature_.head_dim, half = width / 2, per_head = n_sinks_ * width;
  // Always turn the originals: turning the cached copy again would add up rounding errors.
  const bool first_move = sink_keys_.empty();
  sink_keys_.resize(heads_ / 2 * per_head);
  for (size_t index = 0; index < heads_ / 2; ++index) {
    const size_t layer = index / signature_.n_kv_heads, head = index % signature_.n_kv_heads;
    if (!signature_.has_rope[layer]) continue;
    const std::vector<float>& offsets = signature_.key_offsets[layer];
    const auto offset = [&](size_t i) {
      return offsets.empty() ? 0 : offsets[head * width + i % width];
    };
    float* original = &sink_keys_[index * per_head];
    typed(signature_.half, cached(2 * layer * signature_.n_kv_heads + head, 0), [&](auto* keys) {
      for (size_t i = 0; first_move && i < per_head; ++i)
        original[i] = static_cast<float>(keys[i]) + offset(i);
      for (size_t channel = 0; channel < half; ++channel) {
        const double angle = static_cast<double>(sink_shift()) * signature_.frequencies[channel];
        const auto cos = static_cast<float>(std::cos(angle)),
                   sin = static_cast<float>(std::sin(angle));
        for (size_t i = channel; i < per_head; i += width) {
          keys[i] = original[i] * cos - original[i + half] * sin - offset(i);
          keys[i + half] = original[i + half] * cos + original[i] * sin - offset(i + half);
        }
      }
    });
  }
}

}  // namespace ane_llama
