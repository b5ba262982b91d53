// A file to read from, in copies or in place.
#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <string_view>

#include "error.h"

namespace ane_llama {

constexpr const char* kEndsEarly = "it ends too early";

// Memory that stays readable for as long as a copy of this does.
struct Bytes {
  std::shared_ptr<const char> data;
  size_t size = 0;

  static Bytes of(std::string text);
  std::string_view view() const { return {data.get(), size}; }
  Bytes from(size_t start) const;
};

template <class T>
T number_at(std::string_view bytes, uint64_t place) {
  require(place <= bytes.size() && sizeof(T) <= bytes.size() - place, kEndsEarly);
  T value;
  std::memcpy(&value, &bytes[place], sizeof(T));
  return value;
}

class File {
 public:
  // `advice` ends the message if it cannot be opened. Anything but a regular file has size 0.
  File(const std::string& path, const char* advice);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  void read(uint64_t start, uint64_t count, std::string& bytes) const;
  // Read and not mapped, so that the weights do not count as our memory.
  uint32_t crc(uint64_t start, uint64_t end, uint32_t value = 0) const;
  // Only the pages in use are ever read. With `is_scattered`, not even their neighbours are.
  Bytes map(uint64_t start, uint64_t count, bool is_scattered = false) const;

  uint64_t size = 0;
  bool is_regular = false;

 private:
  int descriptor_;
};

}  // namespace ane_llama
