#include "step/state/ring.h"

namespace ane_llama {

// The sinks move this far at a time. The first is seen from size + stride - 1 at most.
size_t Ring::stride() const {
  constexpr size_t kMaxStride = 1024;
  constexpr size_t kForUnknownReach = 256;
  constexpr size_t kPastReach = 32;  // the cache alone is longer than training was
  if (reach == 0) return kForUnknownReach;
  if (size >= reach) return kPastReach;
  return std::min(reach - size, kMaxStride);
}

size_t Ring::sink_shift(size_t length) const {
  return n_sinks == 0 ? 0 : evicted(length) / stride() * stride();
}

size_t Ring::room(size_t length) const {
  if (n_sinks == 0) return SIZE_MAX;
  const size_t next_move = size + sink_shift(length) + stride();
  return next_move - length;
}

size_t Ring::slot_of(size_t position) const {
  return position < n_sinks ? position : n_sinks + (position - n_sinks) % window();
}

size_t Ring::make_way(Store& store, UndoLog& log, size_t position) {
  const size_t slot = slot_of(position);
  if (position >= size) store.take(slot, log.push());
  return slot;
}

void Ring::bring_back(Store& store, UndoLog& log, size_t count) {
  for (; count > 0; --count) {
    const char* entry = log.pop();
    store.put(slot_of(Store::position_in(entry)), entry);
  }
}

}  // namespace ane_llama
