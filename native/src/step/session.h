// An engine and an InputManager: rows in, logits out.
#pragma once

#include "step/input_manager.h"

namespace ane_llama {

class Session {
 public:
  Session(const Signature& signature, std::unique_ptr<Engine> engine);

  // Nothing enters the cache until the manager commits it.
  const Tensors& run_body(const Rows& rows);
  // For `count` of the body's rows, which are `seq_length` at most.
  const Tensors& run_head(const Tensors& body_outputs, size_t first, size_t count);

  const Signature& signature() const { return signature_; }
  InputManager& manager() { return manager_; }
  const InputManager& manager() const { return manager_; }
  // Of weights and of the cache, by all calls so far.
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  const Signature& signature_;
  std::unique_ptr<Engine> engine_;
  InputManager manager_;
  Method head_;  // with the last call's shapes
  Tensors head_inputs_;
  uint64_t bytes_read_ = 0;
};

}  // namespace ane_llama
