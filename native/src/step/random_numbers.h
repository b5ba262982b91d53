// The numbers of Python's random.Random(seed).random().
#pragma once

#include <cstdint>
#include <random>

namespace ane_llama {

class RandomNumbers {
 public:
  explicit RandomNumbers(uint64_t seed);
  // From 0 to just under 1.
  double next();

 private:
  std::mt19937 generator_;
};

}  // namespace ane_llama
