#include "decoder.h"

#include <algorithm>
#include <chrono>

#include "step/sampler.h"

namespace ane_llama {
namespace {

constexpr size_t kDraftersLookBack = 4096;  // tokens of a reused prompt
constexpr int32_t kMostReservedTokens = 1 << 16;

double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int32_t child_of(const Rows& rows, int32_t parent, int32_t token) {
  for (size_t row = 1; row < rows.tokens.size(); ++row) {
    if (rows.parents[row] == parent && rows.tokens[row] == token) return static_cast<int32_t>(row);
  }
  return -1;
}

Eviction eviction_of(const ane_llama_params& params) {
  return {static_cast<size_t>(params.n_sinks), params.eviction};
}

// Null if the generation may go on.
const char* limit_met(const Generation& result, const ane_llama_params& params,
                      const Constraint* constraint) {
  // Nothing else could follow, so it needs no call.
  if (constraint != nullptr && constraint->is_finished()) return "stop_token";
  const size_t length = result.prompt.size() + result.tokens.size();
  if (result.tokens.size() == static_cast<size_t>(params.n_steps)) return "n_steps";
  if (length == static_cast<size_t>(params.max_seq_length)) return "max_seq_length";
  return nullptr;
}

}  // namespace

size_t expected_tokens(const ane_llama_params& params) {
  const int32_t limit = params.n_steps > 0 ? params.n_steps : params.max_seq_length;
  return std::min(limit, kMostReservedTokens);
}

Decoder::Decoder(const Signature& signature, std::unique_ptr<Engine> engine, NgramTable table,
                 Ids stop_ids, size_t vocab_size)
    : signature_(signature),
      engine_(std::move(engine)),
      manager_(signature),
      drafter_(std::move(table), signature.seq_length),
      stop_ids_(std::move(stop_ids)),
      vocab_size_(vocab_size),
      head_inputs_(signature.head().inputs.size()),
      logits_(signature.vocab_size) {
  for (Ids* ids : {&path_, &rows_.tokens, &rows_.parents}) ids->reserve(signature.seq_length);
}

size_t Decoder::sure_window(const ane_llama_params& params) const {
  return manager_.sure_window(eviction_of(params));
}

const Tensors& Decoder::run_body() {
  return engine_->run(signature_.body(), manager_.prepare(rows_));
}

const Tensors& Decoder::run_head(const Tensors& body_outputs) {
  if (&signature_.head() == &signature_.body()) return body_outputs;
  std::fill(head_inputs_.begin(), head_inputs_.end(), body_outputs[signature_.hidden]);
  return engine_->run(signature_.head(), head_inputs_);
}

// As many of the prompt's tokens as fit in a step, as one chain of rows. A step ends with the
// pinned tokens, unless they are too few to be worth one.
void Decoder::take_chunk(const Ids& prompt, size_t start, size_t n_sinks) {
  const bool in_system_prompt = n_sinks >= signature_.seq_length && start < n_sinks;
  const size_t end = in_system_prompt ? std::min(n_sinks, prompt.size()) : prompt.size();
  const auto count = static_cast<int32_t>(std::min(manager_.room(), end - start));
  for (Ids* ids : {&path_, &rows_.tokens, &rows_.parents}) ids->clear();
  for (int32_t row = 0; row < count; ++row) {
    rows_.tokens.push_back(prompt[start + row]);
    rows_.parents.push_back(row - 1);
    path_.push_back(row);
  }
}

// The head's outputs for the last step, or null if cancelled. No earlier step runs the head.
const Tensors* Decoder::prefill(const ane_llama_params& params, const Listener& listener,
                                const Generation& result) {
  const Ids& prompt = result.prompt;
  const bool speculation = params.speculation;
  size_t fed = result.reused_tokens;
  if (speculation) {
    drafter_.reset();
    const size_t first = fed - std::min(fed, kDraftersLookBack);
    for (size_t index = first; index < fed; ++index) drafter_.extend(prompt[index]);
  }
  while (listener.goes_on()) {
    take_chunk(prompt, fed, params.n_sinks);
    fed += rows_.tokens.size();
    const Tensors& body_outputs = run_body();
    manager_.commit(body_outputs, path_);
    if (fed == prompt.size()) {
      const Tensors& outputs = run_head(body_outputs);
      if (speculation) drafter_.learn(signature_, outputs, rows_, path_);
      return &outputs;
    }
    if (speculation) {
      for (const int32_t token : rows_.tokens) drafter_.extend(token);
    }
  }
  return nullptr;
}

void Decoder::decode(const ane_llama_params& params, const Listener& listener, Generation& result) {
  double start = seconds();
  Sampler sampler(params, signature_.generation, vocab_size_, result.prompt);
  result.reused_tokens =
      manager_.reuse(result.prompt, eviction_of(params), listener.after_prompt != nullptr);
  result.tokens.reserve(expected_tokens(params));
  manager_.reserve(result.prompt.size() + expected_tokens(params));

  Constraint* constraint = listener.constraint;
  // Samples a token and records it, and says whether to go on.
  const auto accept = [&](const Tensors& outputs, int32_t row) {
    read_logits(signature_, outputs, row, logits_);
    const int32_t token = sampler.sample(logits_.data(), constraint);
    if (std::find(stop_ids_.begin(), stop_ids_.end(), token) != stop_ids_.end() ||
        (constraint != nullptr && constraint->is_stop(token))) {
      result.stop_reason = "stop_token";
      return false;
    }
    result.tokens.push_back(token);
    result.stop_reason =
        listener.ends_text(token) ? "stop_text" : limit_met(result, params, constraint);
    return result.stop_reason == nullptr;
  };

  const Tensors* outputs = prefill(params, listener, result);
  if (outputs != nullptr) accept(*outputs, path_.back());
  result.prefill_seconds = seconds() - start;
  if (outputs != nullptr && listener.after_prompt) listener.after_prompt();
  while (outputs != nullptr && result.stop_reason == nullptr && listener.goes_on()) {
    start = seconds();
    drafter_.draft(result.tokens.back(), params.speculation ? manager_.room() : 1, rows_);
    const Tensors& body_outputs = run_body();
    outputs = &run_head(body_outputs);
    // Each token is sampled from the model's own row. The draft only decides whether the next row
    // is at hand.
    path_.assign(1, 0);
    while (accept(*outputs, path_.back())) {
      const int32_t child = child_of(rows_, path_.back(), result.tokens.back());
      if (child < 0) break;
      path_.push_back(child);
    }
    manager_.commit(body_outputs, path_);
    if (params.speculation) drafter_.learn(signature_, *outputs, rows_, path_);
    ++result.decode_calls;
    result.decode_seconds += seconds() - start;
  }
  if (result.stop_reason == nullptr) result.stop_reason = "cancelled";
  result.evicted_tokens = manager_.evicted_tokens();
}

}  // namespace ane_llama
