// Moving cached keys to other positions.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace ane_llama {

class Rotation {
 public:
  explicit Rotation(const std::vector<double>& frequencies)
      : frequencies_(frequencies), cos_(frequencies.size(), 1), sin_(frequencies.size(), 0) {}

  // Writes `original` as if its position were later by `distance`. The graph took `offset`, which
  // may be null, off it after RoPE. That can be a thousand times its size, so it is put back and
  // taken off again in double.
  template <class T>
  void apply(const T* original, const double* offset, int64_t distance, T* key) {
    if (distance != distance_) set_distance(distance);
    const size_t half = frequencies_.size();
    for (size_t i = 0; i < half; ++i) {
      const double first_offset = offset == nullptr ? 0 : offset[i];
      const double second_offset = offset == nullptr ? 0 : offset[i + half];
      const double first = static_cast<float>(original[i]) + first_offset;
      const double second = static_cast<float>(original[i + half]) + second_offset;
      key[i] = static_cast<float>(first * cos_[i] - second * sin_[i] - first_offset);
      key[i + half] = static_cast<float>(second * cos_[i] + first * sin_[i] - second_offset);
    }
  }

 private:
  void set_distance(int64_t distance) {
    distance_ = distance;
    for (size_t i = 0; i < frequencies_.size(); ++i) {
      const double angle = static_cast<double>(distance) * frequencies_[i];
      cos_[i] = std::cos(angle);
      sin_[i] = std::sin(angle);
    }
  }

  const std::vector<double>& frequencies_;
  int64_t distance_ = 0;  // neighbouring keys mostly share it
  std::vector<double> cos_, sin_;
};

}  // namespace ane_llama
