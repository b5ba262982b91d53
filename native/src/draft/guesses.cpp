#include "draft/guesses.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ane_llama {
namespace {

struct Matching {
  unsigned places;  // a bit for each place of the context that must match
  size_t used;      // how many of a slot's guesses are sources
};
// The text so far, and then the model's recent predictions.
constexpr std::array<Matching, 10> kTables = {{{0b11111, 1},
                                               {0b111, 1},
                                               {0b11, 1},
                                               {0b1, 1},
                                               {0b111, 1},
                                               {0b11, 3},
                                               {0b1, 3},
                                               {0b1110, 3},
                                               {0b110, 1},
                                               {0b1101, 1}}};
constexpr size_t kTextTables = 4;
constexpr unsigned kSlotBits = 13, kTokenBits = 20;
constexpr uint32_t kFading = 32;

}  // namespace

uint32_t packed(int32_t id, float probability) {
  const float strength = std::sqrt(std::sqrt(probability)) * 255;
  return strength >= 1
             ? static_cast<uint32_t>(id) << 8U | static_cast<uint32_t>(std::min(strength, 255.0F))
             : 0;
}

NgramTable::NgramTable(const Files& arrays, size_t vocab_size)
    : stand_ins(read_array<int32_t>(arrays, "stand_ins", "<i4")) {
  const auto contexts = read_array<int64_t>(arrays, "contexts", "<i8");
  const auto ids = read_array<int32_t>(arrays, "ids", "<i4"),
             common_ids = read_array<int32_t>(arrays, "common_ids", "<i4");
  const auto chances = read_array<uint8_t>(arrays, "chances", "|u1");
  const auto common_chances = read_array<float>(arrays, "common_chances", "<f4");
  require(ids.size() == contexts.size() * kWidth && chances.size() == ids.size() &&
              stand_ins.size() == vocab_size && common_ids.size() == common_chances.size(),
          "its drafter's sizes disagree");
  const auto known = [vocab_size](int32_t id) { return static_cast<size_t>(id) < vocab_size; };
  for (const Ids* list : {&ids, &common_ids, &std::as_const(stand_ins)}) {
    require(std::all_of(list->begin(), list->end(), known), "its drafter has an id out of range");
  }
  rows.resize(contexts.size());
  for (size_t index = 0; index < ids.size(); ++index) {
    rows[index / kWidth].first = contexts[index / kWidth];
    rows[index / kWidth].second[index % kWidth] =
        packed(ids[index], static_cast<float>(chances[index]) / 255);
  }
  std::sort(rows.begin(), rows.end());
  for (size_t i = 0; i < std::min(kWidth, common_ids.size()); ++i)
    common[i] = packed(common_ids[i], common_chances[i]);
}

const Guess* NgramTable::find(int64_t context) const {
  const auto row = std::partition_point(rows.begin(), rows.end(),
                                        [context](const auto& at) { return at.first < context; });
  return row != rows.end() && row->first == context ? &row->second : nullptr;
}

Guesses::Guesses(NgramTable shipped) : shipped_(std::move(shipped)) {}

void Guesses::reset() {
  slots_.assign(kTables.size() << kSlotBits, {});
  guesses_.resize(slots_.size());
  step_ = 1;  // 0 marks a slot that is empty
}

std::pair<uint64_t, size_t> Guesses::locate(const Context& context, size_t table) const {
  uint64_t key = 0, factor = 1;
  for (size_t place = 0; place < context.size(); ++place) {
    factor *= 0x9E3779B97F4A7C15;
    key += factor * context[place] * (kTables[table].places >> place & 1U);
  }
  return {key, (table << kSlotBits) + (key >> (64 - kSlotBits))};
}

void Guesses::add_text(const Context& context, int32_t token) {
  for (size_t table = 0; table < kTextTables; ++table) {
    const auto [key, slot] = locate(context, table);
    const bool known = slots_[slot].step > 0 && slots_[slot].key == key;
    Guess& guess = guesses_[slot][0];
    for (size_t i = kWidth - 1; i > 0; --i)
      guess[i] = known ? std::max(guess[i - 1], kFading) - kFading : 0;
    guess[0] = packed(token, 1);
    slots_[slot] = {key, step_, 0};
  }
}

void Guesses::add_prediction(const Context& context, const Guess& guess) {
  for (size_t table = kTextTables; table < kTables.size(); ++table) {
    const auto [key, index] = locate(context, table);
    Slot& slot = slots_[index];
    std::array<Guess, kKept>& kept = guesses_[index];
    if (slot.step != step_) {
      for (size_t age = kKept - 1; age > 0; --age)
        kept[age] = slot.step > 0 && slot.key == key ? kept[age - 1] : Guess();
      slot = {key, step_, 0};
    }
    if (slot.key == key && slot.written < kKept) kept[slot.written] = guess;
    ++slot.written;
  }
}

std::array<const Guess*, Guesses::kSources> Guesses::find(const Context& context) const {
  std::array<const Guess*, kSources> found{};
  size_t source = 0;
  for (size_t table = 0; table < kTables.size(); ++table) {
    const auto [key, slot] = locate(context, table);
    const bool known = slots_[slot].step > 0 && slots_[slot].key == key;
    for (size_t age = 0; age < kTables[table].used; ++age)
      found[source++] = known ? &guesses_[slot][age] : nullptr;
  }
  if (shipped_.stand_ins.empty()) return found;
  const uint64_t one = context[0], two = one + (uint64_t{context[1]} << kTokenBits);
  for (const uint64_t key : {two + (uint64_t{context[2]} << 2 * kTokenBits), two, one}) {
    found[source++] = shipped_.find(static_cast<int64_t>(key));
  }
  if (found[source - 1] == nullptr) found[source] = shipped_.find(shipped_.stand_ins[one - 1] + 1);
  found[source + 1] = &shipped_.common;
  return found;
}

}  // namespace ane_llama
