// All that the cache holds, as a file for the model that made it. Python writes and reads the same
// file, which docs/runner-contract.md specifies.
#pragma once

#include "step/input_manager.h"

namespace ane_llama {

struct SavedPrompts {
  const Signature& signature;
  const std::string& fingerprint;
  InputManager& manager;

  // It replaces no file but a saved prompt.
  void save(const std::string& path) const;
  // A file that is refused leaves the manager as it was.
  void load(const std::string& path) const;
};

// Refuses a path at which there is something else.
void check_may_save_prompt(const std::string& path);

}  // namespace ane_llama
