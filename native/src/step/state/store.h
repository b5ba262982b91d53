// The memory of a K/V cache. It knows nothing of which token belongs where.
#pragma once

#include "step/engine.h"
#include "step/values.h"

namespace ane_llama {

constexpr int32_t kEmpty = -1;

// A layer's planes. Only some stores have the third, with each key as the model gave it.
constexpr size_t kKeys = 0;
constexpr size_t kValues = 1;
constexpr size_t kOriginalKeys = 2;

// One block of [layers, planes, heads, width, head_dim]. A step's inputs point into it.
class Store {
 public:
  // `input` is the K or V of one of the layers.
  Store(size_t layer_count, const TensorSpec& input, bool keeps_originals, size_t first_width);

  char* at(size_t layer, size_t plane, size_t head, size_t slot) const {
    return values_.data() + (((layer * planes + plane) * heads + head) * width + slot) * head_bytes;
  }
  // By slot. Under KeyDiff, the heads differ in what they hold.
  int32_t* positions(size_t layer, size_t head) {
    return &positions_[(layer * heads + head) * slots];
  }
  const int32_t* positions(size_t layer, size_t head) const {
    return &positions_[(layer * heads + head) * slots];
  }

  // In place. The slots that it takes away must be empty.
  void resize(size_t new_width);
  // Copies one row of a layer's outputs, which have `rows` of them.
  void write(size_t layer, size_t slot, int32_t position, const void* keys, const void* values,
             size_t row, size_t rows);
  // An entry is a copy of one slot.
  size_t entry_bytes() const;
  void take(size_t slot, char* entry) const;
  void put(size_t slot, const char* entry);
  static int32_t position_in(const char* entry);
  // Each slot from `first` to `end` gets what slot `order[slot]` held.
  void reorder(size_t layer, size_t head, size_t first, size_t end, const size_t* order);
  // Empties the slots from `first` to `end`, with zeros: a mask does not hide an inf or a NaN.
  void clear(size_t first, size_t end);

  size_t layers, planes, heads, slots, head_dim, head_bytes;
  size_t width;  // how many of the first slots the block has. Any others are empty.
  bool half;

 private:
  Buffer values_, scratch_;
  Ids positions_;
};

// What was evicted. When it is full, the oldest entry makes way.
class UndoLog {
 public:
  UndoLog(size_t capacity, size_t entry_bytes)
      : capacity_(capacity), entry_bytes_(entry_bytes), entries_(capacity * entry_bytes) {}

  size_t size() const { return size_; }
  void clear() { size_ = 0; }
  char* push();
  const char* pop();
  // The oldest first.
  const char* operator[](size_t index) const {
    return entries_.data() + (next_ + capacity_ - size_ + index) % capacity_ * entry_bytes_;
  }

 private:
  size_t capacity_;
  size_t entry_bytes_;
  size_t size_ = 0;
  size_t next_ = 0;
  Buffer entries_;
};

}  // namespace ane_llama
