// A caller's options: checked, and filled in from the file.
#pragma once

#include "file/signature.h"

namespace ane_llama {

constexpr int32_t kDefaultSinks = -1;

// Refuses a value out of range, and puts a number in the place of each default.
ane_llama_params resolved(ane_llama_params params, const Signature& signature);

// The caller's, and then the model's, unless a grammar decides where the answer ends.
std::vector<std::string> stop_texts(const ane_llama_params& params, const Signature& signature,
                                    bool is_bound);

}  // namespace ane_llama
