#include "step/state/store.h"

#include <algorithm>
#include <cstring>

namespace ane_llama {

Store::Store(size_t layer_count, const TensorSpec& input, bool keeps_originals, size_t first_width)
    : layers(layer_count),
      planes(keeps_originals ? 3 : 2),
      heads(input.shape[1]),
      slots(input.shape[2]),
      head_dim(input.shape[3]),
      head_bytes(head_dim * input.value_bytes()),
      width(first_width),
      half(input.half()),
      values_(layers * planes * input.bytes()),
      scratch_(slots * std::max(head_bytes, sizeof(int32_t))),
      positions_(layers * heads * slots, kEmpty) {}

void Store::resize(size_t new_width) {
  if (new_width == width) return;
  const size_t runs = layers * planes * heads;
  const size_t old_bytes = width * head_bytes;
  const size_t new_bytes = new_width * head_bytes;
  const size_t kept = std::min(old_bytes, new_bytes);
  for (size_t count = 0; count < runs; ++count) {
    // In the order in which no run lands on one that has yet to move.
    const size_t run = new_width > width ? runs - 1 - count : count;
    char* moved = values_.data() + run * new_bytes;
    std::memmove(moved, values_.data() + run * old_bytes, kept);
    std::memset(moved + kept, 0, new_bytes - kept);
  }
  width = new_width;
}

void Store::write(size_t layer, size_t slot, int32_t position, const void* keys, const void* values,
                  size_t row, size_t rows) {
  for (size_t plane = 0; plane < planes; ++plane) {
    const auto* source = static_cast<const char*>(plane == kValues ? values : keys);
    for (size_t head = 0; head < heads; ++head) {
      std::memcpy(at(layer, plane, head, slot), source + (head * rows + row) * head_bytes,
                  head_bytes);
    }
  }
  for (size_t head = 0; head < heads; ++head) positions(layer, head)[slot] = position;
}

size_t Store::entry_bytes() const {
  return layers * heads * (sizeof(int32_t) + planes * head_bytes);
}

void Store::take(size_t slot, char* entry) const {
  for (size_t head = 0; head < layers * heads; ++head, entry += sizeof(int32_t)) {
    std::memcpy(entry, &positions_[head * slots + slot], sizeof(int32_t));
  }
  for (size_t head = 0; head < layers * planes * heads; ++head, entry += head_bytes) {
    std::memcpy(entry, at(0, 0, head, slot), head_bytes);
  }
}

void Store::put(size_t slot, const char* entry) {
  for (size_t head = 0; head < layers * heads; ++head, entry += sizeof(int32_t)) {
    std::memcpy(&positions_[head * slots + slot], entry, sizeof(int32_t));
  }
  for (size_t head = 0; head < layers * planes * heads; ++head, entry += head_bytes) {
    std::memcpy(at(0, 0, head, slot), entry, head_bytes);
  }
}

int32_t Store::position_in(const char* entry) {
  int32_t position = 0;
  std::memcpy(&position, entry, sizeof(position));
  return position;
}

void Store::reorder(size_t layer, size_t head, size_t first, size_t end, const size_t* order) {
  const auto gather = [&](void* items, size_t item_bytes) {
    auto* bytes = static_cast<char*>(items);
    std::memcpy(scratch_.data(), bytes, end * item_bytes);
    for (size_t slot = first; slot < end; ++slot) {
      std::memcpy(bytes + slot * item_bytes, scratch_.data() + order[slot] * item_bytes,
                  item_bytes);
    }
  };
  for (size_t plane = 0; plane < planes; ++plane) gather(at(layer, plane, head, 0), head_bytes);
  gather(positions(layer, head), sizeof(int32_t));
}

void Store::clear(size_t first, size_t end) {
  for (size_t head = 0; head < layers * heads; ++head) {
    std::fill_n(positions_.data() + head * slots + first, end - first, kEmpty);
  }
  for (size_t head = 0; head < layers * planes * heads; ++head) {
    std::memset(at(0, 0, head, first), 0, (end - first) * head_bytes);
  }
}

char* UndoLog::push() {
  char* entry = entries_.data() + next_ * entry_bytes_;
  next_ = (next_ + 1) % capacity_;
  size_ = std::min(size_ + 1, capacity_);
  return entry;
}

const char* UndoLog::pop() {
  next_ = (next_ + capacity_ - 1) % capacity_;
  --size_;
  return entries_.data() + next_ * entry_bytes_;
}

}  // namespace ane_llama
