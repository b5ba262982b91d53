// A K/V cache as the arrays of a saved prompt. Only the filled slots are written.
#include "step/state/kv_cache.h"

namespace ane_llama {
namespace {

constexpr Dtypes::Type kPositionType = Dtypes::of<int64_t>();

char* write_positions(const void* positions, size_t count, char* out) {
  for (size_t index = 0; index < count; ++index, out += sizeof(int64_t)) {
    const int64_t position =
        Store::position_in(static_cast<const char*>(positions) + index * sizeof(int32_t));
    std::memcpy(out, &position, sizeof(position));
  }
  return out;
}

void read_positions(const int64_t* saved, size_t count, size_t length, void* positions) {
  for (size_t index = 0; index < count; ++index, ++saved) {
    require(static_cast<size_t>(*saved) < length, "it has a position out of range");
    const auto position = static_cast<int32_t>(*saved);
    std::memcpy(static_cast<char*>(positions) + index * sizeof(position), &position,
                sizeof(position));
  }
}

void write_log(const UndoLog& log, const Store& store, ArrayWriter& arrays) {
  const size_t heads = store.layers * store.heads;
  const size_t plane_bytes = heads * store.planes * store.head_bytes;
  char* out = arrays.add("evicted_planes", Dtypes::of_floats(store.half),
                         {log.size(), store.layers, store.planes, store.heads, store.head_dim});
  for (size_t index = 0; index < log.size(); ++index) {
    out = std::copy_n(log[index] + heads * sizeof(int32_t), plane_bytes, out);
  }
  out = arrays.add("evicted_positions", kPositionType, {log.size(), store.layers, store.heads});
  for (size_t index = 0; index < log.size(); ++index) out = write_positions(log[index], heads, out);
}

// Python keeps more entries than we do, and then the oldest make way.
void read_log(const Arrays& arrays, const Store& store, size_t length, UndoLog& log) {
  const size_t heads = store.layers * store.heads;
  const size_t plane_bytes = heads * store.planes * store.head_bytes;
  const size_t count = arrays.get<int64_t>("evicted_positions").size() / heads;
  const Array<int64_t> positions(
      arrays.bytes("evicted_positions", kPositionType, {count, store.layers, store.heads}));
  const Bytes planes =
      arrays.bytes("evicted_planes", Dtypes::of_floats(store.half),
                   {count, store.layers, store.planes, store.heads, store.head_dim});
  for (size_t index = 0; index < count; ++index) {
    char* entry = log.push();
    read_positions(positions.begin() + index * heads, heads, length, entry);
    planes.view().copy(entry + heads * sizeof(int32_t), plane_bytes, index * plane_bytes);
  }
}

}  // namespace

void KvCache::write(const std::any& snapshot, ArrayWriter& arrays) const {
  const auto& [store, log, length, sinks] = std::any_cast<const Held&>(snapshot);
  const Dtypes::Type type = Dtypes::of_floats(store.half);
  const size_t count = length - policy_->evicted(length);
  const auto whole = static_cast<int64_t>(length);
  std::memcpy(arrays.add("length", kPositionType, {}), &whole, sizeof(whole));

  char* out =
      arrays.add("planes", type, {store.layers, store.planes, store.heads, count, store.head_dim});
  for (size_t head = 0; head < store.layers * store.planes * store.heads; ++head) {
    out = std::copy_n(store.at(0, 0, head, 0), count * store.head_bytes, out);
  }
  out = arrays.add("positions", kPositionType, {store.layers, store.heads, count});
  for (size_t head = 0; head < store.layers * store.heads; ++head) {
    out = write_positions(store.positions(0, head), count, out);
  }
  if (log.size() > 0) write_log(log, store, arrays);
  if (sinks.empty()) return;
  out = arrays.add("original_sinks", type,
                   {store.layers, store.heads, policy_->n_sinks, store.head_dim});
  std::copy(sinks.begin(), sinks.end(), out);
}

std::any KvCache::read(const Arrays& arrays, size_t length, const Eviction& eviction) const {
  require(!group_.sinks || eviction.n_sinks < policy_->size, "it has too many sinks");
  require(static_cast<size_t>(arrays.get<int64_t>("length")[0]) == length, "its lengths disagree");
  const std::unique_ptr<Policy> policy = policy_for(eviction);
  Held held = empty_cache(length);
  Store& store = held.store;
  const Dtypes::Type type = Dtypes::of_floats(store.half);
  const size_t count = length - policy->evicted(length);
  const size_t head_bytes = count * store.head_bytes;

  const Bytes planes = arrays.bytes(
      "planes", type, {store.layers, store.planes, store.heads, count, store.head_dim});
  for (size_t head = 0; head < store.layers * store.planes * store.heads; ++head) {
    planes.view().copy(store.at(0, 0, head, 0), head_bytes, head * head_bytes);
  }
  const Array<int64_t> positions(
      arrays.bytes("positions", kPositionType, {store.layers, store.heads, count}));
  for (size_t head = 0; head < store.layers * store.heads; ++head) {
    read_positions(positions.begin() + head * count, count, length, store.positions(0, head));
  }
  if (arrays.has("evicted_positions")) read_log(arrays, store, length, held.log);
  if (!moves_origin() && policy->sink_shift(length) > 0 && policy->n_sinks > 0) {
    const Bytes sinks = arrays.bytes("original_sinks", type,
                                     {store.layers, store.heads, policy->n_sinks, store.head_dim});
    held.original_sinks.assign(sinks.view().begin(), sinks.view().end());
  }
  return held;
}

}  // namespace ane_llama
