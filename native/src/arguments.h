// The C header's structs, checked and turned into the library's own.
#pragma once

#include <algorithm>
#include <cstring>

#include "model.h"

namespace ane_llama {

template <class T>
T* not_null(T* pointer, const std::string& name) {
  if (pointer == nullptr) throw bad_argument(name + " is NULL. Give one.");
  return pointer;
}

template <class T>
size_t stated_size(const T* given, const std::string& name) {
  if (not_null(given, name)->size >= sizeof(size_t)) return given->size;
  throw bad_argument(name + " has no size. Set its `size` to its sizeof.");
}

// An older caller's struct lacks fields, which are then zero. A newer one's must not use its own.
template <class T>
T read_sized(const T* given, const std::string& name) {
  const size_t size = stated_size(given, name);
  const std::string_view bytes(reinterpret_cast<const char*>(given), size);
  if (bytes.find_first_not_of('\0', sizeof(T)) != std::string_view::npos) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                name + " sets a field that this release lacks. Upgrade the library.");
  }
  T known = {};
  std::memcpy(&known, given, std::min(size, sizeof(T)));
  return known;
}

template <class T>
void write_sized(T known, T* wanted, const std::string& name) {
  known.size = stated_size(wanted, name);
  std::memset(wanted, 0, known.size);
  std::memcpy(wanted, &known, std::min(known.size, sizeof(T)));
}

ane_llama_params or_default(const ane_llama_params* params);
OpenOptions open_options_of(const ane_llama_open_options* options);
Chat chat_of(const ane_llama_message* messages, size_t count);
Request request_of(const ane_llama_request& given);

}  // namespace ane_llama
