// What a .pte carries beside its network. ExecuTorch trusts its input, so it is given only a file
// that passed here.
#pragma once

#include <string>

#include "file/archive.h"
#include "file/signature.h"

namespace ane_llama {

struct Contents {
  Signature signature;
  Files tokenizer, drafter;  // these three are empty where the file has none
  std::string chat;
};

Contents read_contents(const std::string& path);

}  // namespace ane_llama
