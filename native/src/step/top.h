// The few best of many values.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ane_llama {

constexpr size_t kWidth = 8;

// The best first. Of equal ranks, the first to come wins.
struct Leaders {
  // Only ranks above `floor` get in.
  explicit Leaders(int32_t floor) { ranks.fill(floor); }

  bool takes(int32_t rank) const { return rank > ranks.back(); }
  void insert(int32_t rank, size_t place) {
    size_t index = kWidth - 1;
    for (; index > 0 && ranks[index - 1] < rank; --index) {
      ranks[index] = ranks[index - 1];
      places[index] = places[index - 1];
    }
    ranks[index] = rank;
    places[index] = static_cast<int32_t>(place);
  }

  std::array<int32_t, kWidth> ranks{}, places{};
};

}  // namespace ane_llama
