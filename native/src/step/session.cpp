#include "step/session.h"

#include <algorithm>

namespace ane_llama {

Session::Session(const Signature& signature, std::unique_ptr<Engine> engine)
    : signature_(signature),
      engine_(std::move(engine)),
      manager_(signature),
      head_(signature.head()),
      head_inputs_(signature.head().inputs.size()) {}

const Tensors& Session::run_body(const Rows& rows) {
  const Tensors& inputs = manager_.prepare(rows);
  bytes_read_ += signature_.body_bytes;
  if (!signature_.has_head()) bytes_read_ += signature_.head_bytes;
  for (const TensorSpec& input : manager_.method().inputs) {
    if (input.role == Role::kState) bytes_read_ += input.bytes();
  }
  return engine_->run(manager_.method(), inputs);
}

const Tensors& Session::run_head(const Tensors& body_outputs, size_t first, size_t count) {
  if (!signature_.has_head()) return body_outputs;
  const TensorSpec& hidden = signature_.body().outputs[signature_.hidden];
  const size_t skipped = first * hidden.shape.back() * hidden.value_bytes();
  std::fill(head_inputs_.begin(), head_inputs_.end(),
            static_cast<char*>(body_outputs[signature_.hidden]) + skipped);
  head_.resize(signature_.head(), signature_.seq_length, signature_.rows_for(count));
  bytes_read_ += signature_.head_bytes;
  return engine_->run(head_, head_inputs_);
}

}  // namespace ane_llama
