#include "decoder.h"

#include <algorithm>
#include <chrono>

#include "step/sampler.h"

namespace ane_llama {
namespace {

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
      session_(signature, std::move(engine)),
      drafter_(signature, std::move(table)),
      stop_ids_(std::move(stop_ids)),
      vocab_size_(vocab_size),
      logits_(signature.vocab_size) {
  for (Ids* ids : {&path_, &rows_.tokens, &rows_.parents}) ids->reserve(signature.most_rows);
}

size_t Decoder::sure_window(const ane_llama_params& params) const {
  return session_.manager().sure_window(eviction_of(params));
}

uint64_t Decoder::bytes_read() {
  const std::optional<DraftModel>& small = drafter_.model();
  return session_.bytes_read() + (small ? small->bytes_read() : 0);
}

// Makes those of the prompt's tokens the rows, and the path too.
void Decoder::take_chain(const Ids& prompt, size_t start, size_t end) {
  for (Ids* ids : {&path_, &rows_.tokens, &rows_.parents}) ids->clear();
  for (int32_t row = 0; start + row < end; ++row) {
    rows_.tokens.push_back(prompt[start + row]);
    rows_.parents.push_back(row - 1);
    path_.push_back(row);
  }
}

// The head's outputs for the prompt's last rows, which become the path. Null if cancelled.
const Tensors* Decoder::prefill(const ane_llama_params& params, const Listener& listener,
                                Generation& result) {
  const Ids& prompt = result.prompt;
  size_t fed = result.reused_tokens;
  const Tensors* body_outputs = nullptr;
  while (fed < prompt.size()) {
    if (!listener.goes_on()) return nullptr;
    take_chain(prompt, fed, fed + manager().prompt_step(prompt.size() - fed));
    fed += path_.size();
    body_outputs = &session_.run_body(rows_);
    manager().commit(*body_outputs, path_);
    ++result.prefill_calls;
  }
  // The drafter learns from the head's other rows, where they are free.
  const size_t last_rows = path_.size();
  const size_t window = signature_.row_cost > 0 ? 1 : std::min(last_rows, signature_.seq_length);
  const size_t window_start = prompt.size() - window;
  take_chain(prompt, window_start, prompt.size());
  const Tensors& outputs = session_.run_head(*body_outputs, last_rows - window, window);
  if (params.speculation) {
    Evidence& evidence = drafter_.evidence();
    evidence.reset();
    const size_t first = window_start - std::min(window_start, kLookBack);
    for (size_t index = first; index < window_start; ++index) evidence.extend(prompt[index]);
    evidence.learn(outputs, rows_, path_);
    if (auto& small = drafter_.model()) small->start(expected_tokens(params));
  }
  return &outputs;
}

void Decoder::decode(const ane_llama_params& params, const Listener& listener, Generation& result) {
  double start = seconds();
  const uint64_t read_before = bytes_read();
  Sampler sampler(params, signature_.generation, vocab_size_, result.prompt);
  result.reused_tokens =
      manager().reuse(result.prompt, eviction_of(params), listener.after_prompt != nullptr);
  result.tokens.reserve(expected_tokens(params));
  manager().reserve(result.prompt.size() + expected_tokens(params));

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
    drafter_.draft(result.tokens.back(), params.speculation ? manager().room() : 1, rows_);
    const Tensors& body_outputs = session_.run_body(rows_);
    outputs = &session_.run_head(body_outputs, 0, rows_.tokens.size());
    // Each token is sampled from the model's own row. The draft only decides whether the next row
    // is at hand.
    path_.assign(1, 0);
    while (accept(*outputs, path_.back())) {
      const int32_t child = child_of(rows_, path_.back(), result.tokens.back());
      if (child < 0) break;
      path_.push_back(child);
    }
    manager().commit(body_outputs, path_);
    if (params.speculation) drafter_.evidence().learn(*outputs, rows_, path_);
    ++result.decode_calls;
    result.decode_seconds += seconds() - start;
  }
  if (result.stop_reason == nullptr) result.stop_reason = "cancelled";
  result.bytes_read = bytes_read() - read_before;
  result.evicted_tokens = manager().evicted_tokens();
}

}  // namespace ane_llama
