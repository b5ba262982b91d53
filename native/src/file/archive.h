// The zips in a .pte: the tokenizer's files, and the drafter's NumPy arrays.
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ane_llama {

using Files = std::map<std::string, std::string, std::less<>>;

Files unzip(std::string_view bytes);

// The values' bytes of `name`.npy, which must be in C order and of NumPy's type `kind`, such as
// "<i4".
std::string_view array_bytes(const Files& files, const std::string& name, const std::string& kind);

template <class T>
std::vector<T> read_array(const Files& files, const std::string& name, const std::string& kind) {
  const std::string_view bytes = array_bytes(files, name, kind);
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
  return values;
}

}  // namespace ane_llama
