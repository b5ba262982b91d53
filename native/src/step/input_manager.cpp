#include "step/input_manager.h"

#include <algorithm>

#include "step/state/conv_rows.h"
#include "step/state/delta_matrices.h"
#include "step/state/lookup.h"

namespace ane_llama {

InputManager::InputManager(const Signature& signature)
    : signature_(signature),
      method_(signature.body()),
      step_{0, 0, Ids(signature.most_rows), Ids(signature.most_rows), Ids(signature.most_rows)},
      tokens_(signature.most_rows * sizeof(int32_t)) {
  for (const TensorSpec& input : signature.body().inputs) {
    inputs_.push_back(input.role == Role::kTokens ? tokens_.data() : nullptr);
  }
  for (const CacheGroup& group : signature.groups) {
    GroupState* state = states_.emplace_back(new_state(group)).get();
    if (state->can_rewind(0)) {
      rewinding_.push_back(state);
    } else {
      waypoints_.add(state);
    }
  }
  // A local window forgets only what its layers could not see anyway.
  for (const KvCache* cache : caches_) {
    if (!cache->is_exact()) lossy_.push_back(cache);
  }
  if (lossy_.empty()) lossy_.assign(caches_.begin(), caches_.end());
}

std::unique_ptr<GroupState> InputManager::new_state(const CacheGroup& group) {
  if (group.kind == "conv") return std::make_unique<ConvRows>(signature_, group);
  if (group.kind == "delta") return std::make_unique<DeltaMatrices>(signature_, group);
  if (group.kind == "lookup") return std::make_unique<Lookup>(signature_, group);
  if (group.kind != "kv") {
    throw unknown_to_this_release("cache group '" + group.name + "' has states of kind '" +
                                  group.kind + "'");
  }
  auto cache = std::make_unique<KvCache>(signature_, group);
  caches_.push_back(cache.get());
  return cache;
}

size_t InputManager::room() const {
  size_t room = signature_.most_rows;
  for (const auto& state : states_) room = std::min(room, state->room());
  return room;
}

size_t InputManager::prompt_step(size_t left) const {
  size_t count = std::min(room(), left);
  if (ids_.size() < system_end()) count = std::min(count, system_end() - ids_.size());
  // Where padding costs as tokens do, a wide step must be over half full.
  const bool is_sparse = !signature_.flexible && 2 * count <= signature_.most_rows;
  return is_sparse ? std::min(count, signature_.seq_length) : count;
}

size_t InputManager::evicted_tokens() const {
  size_t count = 0;
  for (const KvCache* cache : lossy_) count = std::max(count, cache->policy().evicted(ids_.size()));
  return count;
}

size_t InputManager::sure_window(const Eviction& eviction) const {
  if (lossy_.empty()) return signature_.cache_size - eviction.n_sinks;
  size_t count = SIZE_MAX;
  for (const KvCache* cache : lossy_) {
    count = std::min(count, cache->policy_for(eviction)->sure_window());
  }
  return count;
}

void InputManager::choose(const Eviction& eviction) {
  for (KvCache* cache : caches_) cache->choose(eviction);
  eviction_ = eviction;
}

size_t InputManager::reuse(const Ids& ids, const Eviction& eviction, bool is_kept) {
  const auto shared_end = std::mismatch(ids_.begin(), ids_.end(), ids.begin(), ids.end() - 1).first;
  const size_t shared = shared_end - ids_.begin();
  size_t length = shared;
  // Another choice makes no difference until the first eviction.
  for (const KvCache* cache : caches_) {
    if (eviction != eviction_ && cache->has_sinks()) {
      length =
          std::min({length, cache->policy().capacity(), cache->policy_for(eviction)->capacity()});
    }
  }
  length = waypoints_.reachable(length, ids_.size());
  const auto can_rewind = [length](const GroupState* state) { return state->can_rewind(length); };
  if (!std::all_of(rewinding_.begin(), rewinding_.end(), can_rewind)) length = 0;
  if (length < ids_.size()) go_back(length);
  choose(eviction);
  const bool is_unmarked = is_kept && length == 0 && system_end() == 0;
  waypoints_.plan(ids.size(), shared, length, is_unmarked ? signature_.most_rows : 0);
  return length;
}

void InputManager::go_back(size_t length) {
  if (length == 0) {
    for (const auto& state : states_) state->reset();
    waypoints_.replace({});
  } else {
    for (GroupState* state : rewinding_) state->rewind(length);
    waypoints_.go_back(length);
  }
  ids_.resize(length);
}

const Tensors& InputManager::prepare(const Rows& rows) {
  auto* tokens = reinterpret_cast<int32_t*>(tokens_.data());
  step_.start = ids_.size();
  step_.count = rows.tokens.size();
  const size_t padded = signature_.rows_for(step_.count);
  for (Ids* ids : {&step_.tokens, &step_.parents, &step_.depths}) ids->resize(padded);
  for (size_t row = 0; row < padded; ++row) {
    // Padding repeats row 0, so it computes nothing that could overflow on its own.
    const size_t source = row < step_.count ? row : 0;
    tokens[row] = step_.tokens[row] = rows.tokens[source];
    step_.parents[row] = rows.parents[source];
    step_.depths[row] = source == 0 ? 0 : step_.depths[rows.parents[source]] + 1;
  }
  method_.name = signature_.is_prefill(padded) ? kPrefill : signature_.body().name.c_str();
  method_.resize(signature_.body(), signature_.seq_length, padded);
  for (const auto& state : states_) {
    state->prepare(step_, inputs_);
    state->narrow(method_);
  }
  return inputs_;
}

void InputManager::commit(const Tensors& outputs, const Ids& path) {
  waypoints_.before_commit(ids_.size(), path.size(), system_end());
  for (const int32_t row : path) ids_.push_back(step_.tokens[row]);
  for (const auto& state : states_) state->commit(outputs, path);
}

InputManager::Snapshot InputManager::snapshot() const {
  Snapshot snapshot{ids_, eviction_, {}, waypoints_.taken()};
  for (const auto& state : states_) snapshot.states.push_back(state->snapshot());
  return snapshot;
}

void InputManager::restore(const Snapshot& snapshot) {
  for (size_t index = 0; index < states_.size(); ++index) {
    states_[index]->restore(snapshot.states.at(index));
  }
  ids_ = snapshot.ids;
  waypoints_.replace(snapshot.waypoints);
  choose(snapshot.eviction);
}

}  // namespace ane_llama
