#include "step/state/kv_cache.h"

#include <cstring>

#include "step/state/keydiff.h"
#include "step/state/ring.h"
#include "step/state/shapes.h"

namespace ane_llama {
namespace {

constexpr float kMasked = -30000;
constexpr size_t kUndoTokens = 256;
constexpr size_t kOriginStride = 256;  // as far as export checks fp16 against fp32
constexpr size_t kSlotRun = 64;  // a flexible network is given the filled slots, rounded up to this

const CacheGroup& checked_kv_group(const Signature& signature, const CacheGroup& group) {
  const TensorSpec& first = first_input(signature.body(), group, 4);
  const size_t heads = first.shape[1];
  const size_t head_dim = first.shape[3];
  const size_t rope_width = 2 * group.frequencies.size();
  check_shapes(signature, group, [&](size_t rows) -> GroupShapes {
    const Shape held = {1, heads, group.slots, head_dim};
    const Shape added = {1, heads, rows, head_dim};
    const Shape rope = {rows, rope_width};
    const std::map<Role, Shape> shared = {{Role::kCos, rope},
                                          {Role::kSin, rope},
                                          {Role::kQueryScale, rope},
                                          {Role::kMask, {rows, group.slots + rows}}};
    return {{held, held}, {added, added}, shared};
  });
  for (const State& state : group.states) {
    require(!state.rotated || rope_width == head_dim, kGroupMisfit);
    require(state.key_offset.empty() || state.key_offset.size() == heads * head_dim, kGroupMisfit);
  }
  return group;
}

}  // namespace

// The length alone decides, so that a reused text is rounded as a new one.
size_t KvCache::width_for(size_t length) const {
  if (!flexible_) return group_.slots;
  const size_t runs = std::max<size_t>((length + kSlotRun - 1) / kSlotRun, 1);
  return std::min(runs * kSlotRun, Policy::usable_slots(group_));
}

KvCache::Held KvCache::empty_cache(size_t length) const {
  const auto has_offset = [](const State& state) { return !state.key_offset.empty(); };
  const std::vector<State>& states = group_.states;
  Store store(states.size(), body_.inputs[states.front().inputs[kKeys]],
              std::any_of(states.begin(), states.end(), has_offset), width_for(length));
  UndoLog log(kUndoTokens, store.entry_bytes());
  return {std::move(store), std::move(log), length, {}};
}

KvCache::KvCache(const Signature& signature, const CacheGroup& group)
    : body_(signature.body()),
      group_(checked_kv_group(signature, group)),
      flexible_(signature.flexible),
      rows_(signature.most_rows),
      // Whole steps, so that a prompt needs no more of them.
      origin_stride_((kOriginStride + signature.seq_length - 1) / signature.seq_length *
                     signature.seq_length),
      held_(empty_cache(0)),
      policy_(policy_for({})),
      rotation_(group.frequencies),
      cos_(rows_ * 2 * group.frequencies.size() * sizeof(float)),
      sin_(cos_),
      query_scales_(cos_),
      mask_(rows_ * (group.slots + rows_) * sizeof(float)),
      level_rows_(rows_) {}

std::unique_ptr<Policy> KvCache::policy_for(const Eviction& eviction) const {
  if (!group_.sinks) return std::make_unique<Ring>(group_, 0);
  const size_t size = Policy::usable_slots(group_);
  if (eviction.n_sinks >= size) {
    throw Error(ANE_LLAMA_BAD_ARGUMENT,
                "n_sinks must be below the cache_size of " + std::to_string(size) + ".");
  }
  if (eviction.policy == ANE_LLAMA_EVICT_KEYDIFF) {
    return std::make_unique<KeyDiff>(group_, eviction.n_sinks, held_.store.head_dim);
  }
  return std::make_unique<Ring>(group_, eviction.n_sinks);
}

void KvCache::choose(const Eviction& eviction) {
  const Store& store = held_.store;
  held_.original_sinks.reserve(store.layers * store.heads * eviction.n_sinks * store.head_bytes);
  policy_ = policy_for(eviction);
}

void KvCache::reset() {
  held_.store.clear(0, filled());
  held_.store.resize(width_for(0));
  held_.log.clear();
  held_.length = 0;
  held_.original_sinks.clear();
}

Ids KvCache::slot_positions() const {
  const int32_t* positions = held_.store.positions(0, 0);
  return {positions, positions + group_.slots};
}

size_t KvCache::origin_at(size_t position) const {
  return moves_origin() ? position / origin_stride_ * origin_stride_ : 0;
}

// No step straddles a move of the sinks or of the origin.
size_t KvCache::room() const {
  const size_t room = policy_->room(held_.length);
  if (!moves_origin()) return room;
  return std::min(room, origin_at(held_.length) + origin_stride_ - held_.length);
}

// A row's RoPE, and the cache's part of its mask.
template <class T>
void KvCache::fill_level(int32_t position, T* cos, T* sin, T* mask) const {
  const size_t half = group_.frequencies.size();
  const auto distance = static_cast<double>(position - origin_at(held_.length));
  for (size_t i = 0; i < half; ++i) {
    const double angle = distance * group_.frequencies[i];
    const auto sine = static_cast<float>(std::sin(angle) * group_.amplitude);
    cos[i] = cos[i + half] = static_cast<float>(std::cos(angle) * group_.amplitude);
    sin[i] = -sine;
    sin[i + half] = sine;
  }
  const T seen = 0.0F;
  const T hidden = kMasked;
  const int32_t oldest = position - static_cast<int32_t>(policy_->window());
  const auto sinks = static_cast<int32_t>(policy_->n_sinks);
  const int32_t* positions = held_.store.positions(0, 0);
  std::transform(positions, positions + held_.store.width, mask, [=](int32_t held) {
    return held != kEmpty && (held >= oldest || held < sinks) ? seen : hidden;
  });
}

// A tree has few levels, and the rows of one level share their window and their RoPE.
template <class T>
void KvCache::fill_rows(const StepRows& step, T* mask) {
  const size_t slots = held_.store.width;
  const size_t columns = slots + rows_;
  const size_t width = 2 * group_.frequencies.size();
  T* cos = reinterpret_cast<T*>(cos_.data());
  T* sin = reinterpret_cast<T*>(sin_.data());
  const T seen = 0.0F;
  const T hidden = kMasked;
  size_t levels = 0;
  for (size_t row = 0; row < rows_; ++row) {
    const size_t depth = step.depths[row];
    T* row_mask = mask + row * columns;
    if (depth == levels) {
      level_rows_[levels++] = row;
      const auto position = static_cast<int32_t>(step.start + depth);
      fill_level(position, cos + row * width, sin + row * width, row_mask);
    } else {
      const size_t peer = level_rows_[depth];
      std::copy_n(cos + peer * width, width, cos + row * width);
      std::copy_n(sin + peer * width, width, sin + row * width);
      std::copy_n(mask + peer * columns, slots, row_mask);
    }
    std::fill_n(row_mask + slots, rows_, hidden);
    const auto own_row = static_cast<int32_t>(row < step.count ? row : 0);
    for (int32_t above = own_row; above >= 0; above = step.parents[above]) {
      const size_t above_depth = step.depths[above];
      const bool is_sink = step.start + above_depth < policy_->n_sinks;
      if (is_sink || depth - above_depth <= policy_->window()) row_mask[slots + above] = seen;
    }
  }
}

template <class T>
void KvCache::fill_query_scales(const StepRows& step, T* scales) const {
  const size_t width = 2 * group_.frequencies.size();
  for (size_t row = 0; row < rows_; ++row) {
    const size_t periods = (step.start + step.depths[row]) / group_.query_period;
    const double scale = 1 + group_.query_growth * std::log1p(static_cast<double>(periods));
    std::fill_n(scales + row * width, width, static_cast<float>(scale));
  }
}

void KvCache::prepare(const StepRows& step, Tensors& inputs) {
  rows_ = step.rows();
  typed(held_.store.half, mask_.data(), [&](auto* mask) { fill_rows(step, mask); });
  if (group_.query_growth != 0) {
    typed(held_.store.half, query_scales_.data(),
          [&](auto* rows) { fill_query_scales(step, rows); });
  }
  lend(body_, group_, Role::kCos, cos_.data(), inputs);
  lend(body_, group_, Role::kSin, sin_.data(), inputs);
  lend(body_, group_, Role::kQueryScale, query_scales_.data(), inputs);
  lend(body_, group_, Role::kMask, mask_.data(), inputs);
  for (size_t layer = 0; layer < group_.states.size(); ++layer) {
    for (const size_t plane : {kKeys, kValues}) {
      inputs[group_.states[layer].inputs[plane]] = held_.store.at(layer, plane, 0, 0);
    }
  }
}

void KvCache::narrow(Method& body) const {
  const size_t unused = group_.slots - held_.store.width;
  if (unused == 0) return;
  for (TensorSpec& input : body.inputs) {
    if (input.group != group_.name) continue;
    if (input.role == Role::kState) input.shape[2] -= unused;
    if (input.role == Role::kMask) input.shape[1] -= unused;
  }
}

void KvCache::commit(const Tensors& outputs, const Ids& path) {
  held_.store.resize(width_for(held_.length + path.size()));
  const size_t origin = origin_at(held_.length);
  const size_t shift = sink_shift();
  for (const int32_t row : path) {
    const size_t slot = policy_->make_way(held_.store, held_.log, held_.length);
    const auto position = static_cast<int32_t>(held_.length++);
    for (size_t layer = 0; layer < group_.states.size(); ++layer) {
      const std::vector<size_t>& places = group_.states[layer].outputs;
      held_.store.write(layer, slot, position, outputs[places[kKeys]], outputs[places[kValues]],
                        row, rows_);
    }
  }
  policy_->after_commit(held_.store, held_.log, held_.length);
  rotate_since(origin, shift);
}

size_t KvCache::evicted_since(size_t length) const {
  return policy_->evicted(held_.length) - policy_->evicted(length);
}

bool KvCache::can_rewind(size_t length) const { return evicted_since(length) <= held_.log.size(); }

void KvCache::rewind(size_t length) {
  const size_t origin = origin_at(held_.length);
  const size_t shift = sink_shift();
  const size_t written = std::min(held_.length, policy_->size);
  policy_->bring_back(held_.store, held_.log, evicted_since(length));
  held_.length = length;
  held_.store.clear(filled(), written);
  held_.store.resize(width_for(length));
  rotate_since(origin, shift);
}

void KvCache::save_sinks() {
  const Store& store = held_.store;
  for (size_t layer = 0; layer < store.layers; ++layer) {
    for (size_t head = 0; head < store.heads; ++head) {
      held_.original_sinks.insert(held_.original_sinks.end(), store.at(layer, kKeys, head, 0),
                                  store.at(layer, kKeys, head, policy_->n_sinks));
    }
  }
}

// Brings the stored keys from that origin and that shift to the present ones.
void KvCache::rotate_since(size_t origin, size_t shift) {
  const bool origin_moved = origin_at(held_.length) != origin;
  if (!origin_moved && sink_shift() == shift) return;
  if (!moves_origin() && shift == 0) save_sinks();
  const size_t count = origin_moved ? filled() : std::min(policy_->n_sinks, filled());
  for (size_t layer = 0; layer < held_.store.layers; ++layer) {
    if (!group_.states[layer].rotated) continue;
    for (size_t head = 0; head < held_.store.heads; ++head) rotate_head(layer, head, count);
  }
  if (sink_shift() == 0) held_.original_sinks.clear();  // the slots hold them again
}

// Always from the keys as the model gave them, so that rounding errors do not add up.
void KvCache::rotate_head(size_t layer, size_t head, size_t count) {
  const Store& store = held_.store;
  const size_t width = store.head_dim;
  const size_t sink_bytes = policy_->n_sinks * store.head_bytes;
  const char* originals =
      moves_origin() ? store.at(layer, kOriginalKeys, head, 0)
                     : held_.original_sinks.data() + (layer * store.heads + head) * sink_bytes;
  const std::vector<double>& offsets = group_.states[layer].key_offset;
  const double* offset = offsets.empty() ? nullptr : &offsets[head * width];
  const int32_t* positions = store.positions(layer, head);
  const size_t shift = sink_shift();
  const auto origin = static_cast<int64_t>(origin_at(held_.length));
  typed(store.half, store.at(layer, kKeys, head, 0), [&](auto* keys) {
    const auto* given = reinterpret_cast<const std::remove_pointer_t<decltype(keys)>*>(originals);
    for (size_t slot = 0; slot < count; ++slot) {
      const size_t moved_by = slot < policy_->n_sinks ? shift : 0;
      const int64_t distance = static_cast<int64_t>(origin_at(positions[slot]) + moved_by) - origin;
      rotation_.apply(given + slot * width, offset, distance, keys + slot * width);
    }
  });
}

}  // namespace ane_llama
