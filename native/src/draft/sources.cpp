#include "draft/sources.h"

#include <algorithm>
#include <utility>

namespace ane_llama {
namespace {

// One hash table for each way of matching a context.
struct HashTable {
  unsigned places;  // a bit for each place that must match; the lowest is the latest token
  size_t ages;      // how many of a slot's lists of proposals are sources
};
constexpr std::array<HashTable, 11> kHashTables = {{
    // The text so far.
    {0b11111, 1},
    {0b111, 1},
    {0b11, 1},
    {0b1, 1},
    // The model's recent predictions.
    {0b111, 1},
    {0b11, 3},
    {0b1, 3},
    {0b1110, 3},
    {0b110, 1},
    {0b1101, 1},
    {0b10, 2},
}};
constexpr size_t kTextTables = 4;
// A newer context takes an older one's slot, so an endless generation needs no more memory.
constexpr unsigned kSlotBits = 13;
constexpr unsigned kTokenBits = 20;  // in a key of the file's table
// The strength that a token of the text loses when another follows its context.
constexpr uint32_t kFading = 32;
constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;  // Fibonacci hashing's multiplier

// The context's key and slot in that hash table.
std::pair<uint64_t, size_t> locate(const Context& context, size_t table) {
  uint64_t key = 0;
  uint64_t factor = 1;
  for (size_t place = 0; place < context.size(); ++place) {
    factor *= kGoldenRatio;
    const bool matched = (kHashTables[table].places >> place & 1U) != 0;
    if (matched) key += factor * context[place];
  }
  return {key, (table << kSlotBits) + (key >> (64 - kSlotBits))};
}

uint64_t ngram_key(const Context& context, size_t length) {
  uint64_t key = 0;
  for (size_t place = 0; place < length; ++place) {
    key += uint64_t{context[place]} << (kTokenBits * place);
  }
  return key;
}

}  // namespace

void Sources::reset() {
  slots_.assign(kHashTables.size() << kSlotBits, {});
  places_.assign(slots_.size(), -1);
  proposals_.clear();
  proposals_.reserve(slots_.size());
  step_ = 1;
}

Sources::ByAge& Sources::proposals_for(size_t slot) {
  if (places_[slot] < 0) {
    places_[slot] = static_cast<int32_t>(proposals_.size());
    proposals_.emplace_back();
  }
  return proposals_[places_[slot]];
}

void Sources::add_text(const Context& context, int32_t token) {
  for (size_t table = 0; table < kTextTables; ++table) {
    const auto [key, index] = locate(context, table);
    Proposals& proposals = proposals_for(index)[0];
    if (!slots_[index].holds(key)) proposals = {};
    for (size_t rank = kWidth - 1; rank > 0; --rank) {
      proposals[rank] = std::max(proposals[rank - 1], kFading) - kFading;
    }
    proposals[0] = as_proposal(token, 1);
    slots_[index] = {key, step_, 0};
  }
}

void Sources::add_prediction(const Context& context, const Proposals& proposals) {
  for (size_t table = kTextTables; table < kHashTables.size(); ++table) {
    const auto [key, index] = locate(context, table);
    Slot& slot = slots_[index];
    ByAge& by_age = proposals_for(index);
    // A step's first row claims the slot, and what its context had there grows older.
    if (slot.step != step_) {
      for (size_t age = kAges - 1; age > 0; --age) {
        by_age[age] = slot.holds(key) ? by_age[age - 1] : Proposals();
      }
      slot = {key, step_, 0};
    }
    // Further rows with the same context take the place of the older predictions.
    if (slot.key == key && slot.rows < kAges) by_age[slot.rows] = proposals;
    ++slot.rows;
  }
}

std::array<const Proposals*, kTokenSources> Sources::propose(const Context& context) const {
  std::array<const Proposals*, kTokenSources> found{};
  size_t source = 0;
  for (size_t table = 0; table < kHashTables.size(); ++table) {
    const auto [key, index] = locate(context, table);
    const bool known = slots_[index].holds(key);
    for (size_t age = 0; age < kHashTables[table].ages; ++age) {
      found[source++] = known ? &proposals_[places_[index]][age] : nullptr;
    }
  }
  if (table_.empty()) return found;
  const Proposals* after_token = table_.find(ngram_key(context, 1));
  found[source++] = table_.find(ngram_key(context, 3));
  found[source++] = table_.find(ngram_key(context, 2));
  found[source++] = after_token;
  // A stand-in serves only a token that has no row.
  if (after_token == nullptr) found[source] = table_.find(table_.stand_in(context[0] - 1) + 1);
  found[source + 1] = &table_.common();
  return found;
}

}  // namespace ane_llama
