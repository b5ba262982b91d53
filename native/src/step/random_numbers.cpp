#include "step/random_numbers.h"

#include <array>

namespace ane_llama {
namespace {

// MT19937's init_by_array, as a seed sequence. The constants are that algorithm's.
class ArraySeed {
 public:
  using result_type = uint32_t;

  explicit ArraySeed(uint64_t seed)
      : key_{static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32U)},
        key_length_(key_[1] == 0 ? 1 : 2) {}

  void generate(uint32_t* state, const uint32_t* end) const {
    const auto size = static_cast<uint32_t>(end - state);
    const auto previous = [state](uint32_t i) { return state[i - 1] ^ (state[i - 1] >> 30U); };
    state[0] = kFirstWord;
    for (uint32_t i = 1; i < size; ++i) state[i] = previous(i) * kFillFactor + i;

    uint32_t place = 1;
    const auto advance = [&] {
      if (++place < size) return;
      state[0] = state[size - 1];
      place = 1;
    };
    for (uint32_t step = 0; step < size; ++step) {
      const uint32_t word = step % key_length_;
      state[place] = (state[place] ^ (previous(place) * kKeyFactor)) + key_[word] + word;
      advance();
    }
    for (uint32_t step = 1; step < size; ++step) {
      state[place] = (state[place] ^ (previous(place) * kMixFactor)) - place;
      advance();
    }
    state[0] = 1U << 31U;  // so that the state is never all zeros
  }

 private:
  static constexpr uint32_t kFirstWord = 19650218;
  static constexpr uint32_t kFillFactor = 1812433253;
  static constexpr uint32_t kKeyFactor = 1664525;
  static constexpr uint32_t kMixFactor = 1566083941;

  std::array<uint32_t, 2> key_;
  uint32_t key_length_;
};

std::mt19937 seeded(uint64_t seed) {
  ArraySeed sequence(seed);
  return std::mt19937(sequence);
}

}  // namespace

RandomNumbers::RandomNumbers(uint64_t seed) : generator_(seeded(seed)) {}

double RandomNumbers::next() {
  // 27 bits and 26 bits make a double's 53.
  const auto high = static_cast<double>(generator_() >> 5U);
  const auto low = static_cast<double>(generator_() >> 6U);
  return (high * 0x1p26 + low) * 0x1p-53;
}

}  // namespace ane_llama
