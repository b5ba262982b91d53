// The one exception of the library. api.cpp turns it into a status and a message.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "ane_llama.h"

// No fused multiply-add, so that every CPU rounds alike. A Swift package cannot say so by a flag.
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

namespace ane_llama {

using Ids = std::vector<int32_t>;

class Error : public std::runtime_error {
 public:
  Error(ane_llama_status code, const std::string& message)
      : std::runtime_error(message), status(code) {}
  ane_llama_status status;
};

inline Error bad_argument(const std::string& message) { return {ANE_LLAMA_BAD_ARGUMENT, message}; }

// For what is read from a file. The caller that knows the file's name adds it, and the way out.
class Damage : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool sound, const char* otherwise) {
  if (!sound) throw Damage(otherwise);
}

}  // namespace ane_llama
