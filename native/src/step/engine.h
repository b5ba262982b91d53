// A method's inputs to its outputs, with no state of the sequence.
#pragma once

#include <memory>

#include "file/signature.h"
#include "open_options.h"

namespace ane_llama {

using Tensors = std::vector<void*>;  // in the method's order

class Engine {
 public:
  virtual ~Engine() = default;
  // `method` has this call's shapes.
  // The inputs are borrowed. The outputs are valid until the next call of that method.
  virtual const Tensors& run(const Method& method, const Tensors& inputs) = 0;
};

std::unique_ptr<Engine> open_executorch(const std::string& path, const Signature& signature,
                                        const OpenOptions& options);

}  // namespace ane_llama
