// What a .pte carries beside its network. ExecuTorch trusts its input, and Apple's release builds
// of it verify nothing, so it is given only a file that passed here.
#pragma once

#include <string>

#include "file/signature.h"
#include "open_options.h"

namespace ane_llama {

struct Contents {
  Signature signature;
  Bytes digest, drafter;
  std::string chat;         // empty where the file has none
  std::string fingerprint;  // what ties a saved prompt to this file
};

Contents read_contents(const std::string& path, const OpenOptions& options = {});

}  // namespace ane_llama
