// A caller's choices for opening a file.
#pragma once

#include <functional>
#include <string>

#include "error.h"

namespace ane_llama {

// Of the whole opening. Loading the network is the rest.
constexpr double kChecksumShare = 0.1;

struct OpenOptions {
  std::string compute_units, cache_directory;  // empty for the file's, and for ExecuTorch's
  std::string draft_model;                     // a path, or empty
  bool skips_checksum = false;
  std::function<bool(double)> progress = [](double /*fraction*/) { return true; };

  void report(double fraction) const {
    if (!progress(fraction)) throw Error(ANE_LLAMA_CANCELLED, "the opening was cancelled.");
  }
};

}  // namespace ane_llama
