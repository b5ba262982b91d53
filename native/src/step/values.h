// Tensors in the file's dtype, which is known only at run time.
#pragma once

#include <executorch/runtime/core/portable_type/half.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <string_view>

// For loops over the vocabulary. x86-64's baseline has only narrow vectors, so the loader picks a
// version by the CPU.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDE_VECTORS __attribute__((flatten, target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define WIDE_VECTORS
#endif

namespace ane_llama {

using Half = executorch::runtime::etensor::Half;

// Calls `work` with `values` as a pointer to their type.
template <class Work>
void typed(bool half, void* values, Work work) {
  if (half) {
    work(static_cast<Half*>(values));
  } else {
    work(static_cast<float*>(values));
  }
}

// Zeros that take no memory until they are written.
class Buffer {
 public:
  explicit Buffer(size_t bytes)
      : bytes_(bytes), memory_(static_cast<char*>(std::calloc(bytes + kOverread, 1)), std::free) {
    if (!memory_) throw std::bad_alloc();
  }
  explicit Buffer(std::string_view values) : Buffer(values.size()) { values.copy(data(), bytes_); }
  Buffer(const Buffer& other) : Buffer(other.bytes_) { other.copy_to(data()); }
  Buffer(Buffer&& other) = default;
  Buffer& operator=(Buffer other) noexcept {
    std::swap(bytes_, other.bytes_);
    std::swap(memory_, other.memory_);
    return *this;
  }
  ~Buffer() = default;

  char* data() const { return memory_.get(); }
  void copy_to(char* values) const { std::memcpy(values, data(), bytes_); }

 private:
  static constexpr size_t kOverread = 128;  // XNNPACK's kernels read past the end of an input
  size_t bytes_;
  std::unique_ptr<char, decltype(&std::free)> memory_;
};

}  // namespace ane_llama
