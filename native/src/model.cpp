#include "model.h"

#include <algorithm>
#include <utility>

#include "text/reply.h"

namespace ane_llama {
namespace {

void expect(bool sound, const std::string& name, const std::string& need) {
  if (!sound) throw Error(ANE_LLAMA_BAD_ARGUMENT, name + " must be " + need + ".");
}

}  // namespace

Model::Model(std::string path, const Reader& read, const EngineFactory& open_engine)
    : path_(std::move(path)) {
  try {
    Contents contents = read(path_);
    signature_ = std::move(contents.signature);
    chat_format_ = std::move(contents.chat);
    if (contents.tokenizer.empty()) {
      throw Error(ANE_LLAMA_UNSUPPORTED,
                  path_ + " carries no tokenizer. Export it again with `--tokenizer`.");
    }
    tokenizer_.emplace(std::exchange(contents.tokenizer, {}), signature_.vocab_size);
    NgramTable table = contents.drafter.empty()
                           ? NgramTable()
                           : NgramTable(std::exchange(contents.drafter, {}), signature_.vocab_size);
    Ids stop_ids = signature_.stop_ids;
    stop_ids.insert(stop_ids.end(), tokenizer_->stop_ids.begin(), tokenizer_->stop_ids.end());
    decoder_.emplace(signature_, open_engine(path_, signature_), std::move(table),
                     std::move(stop_ids), std::min(tokenizer_->vocab_size, signature_.vocab_size));
  } catch (const Damage& how) {
    throw damaged(how);
  }
}

Error Model::damaged(const Damage& how) const {
  return {ANE_LLAMA_BAD_FILE,
          path_ + " is damaged: " + how.what() + ". Copy it again, or export it again."};
}

void Model::settle(ane_llama_params& params) const {
  const auto slots = static_cast<int32_t>(signature_.cache_size);
  expect(params.temperature >= 0 && params.temperature < 1e30, "temperature", "0 (greedy) or more");
  expect(params.top_p > 0 && params.top_p <= 1, "top_p", "over 0 and at most 1 (no limit)");
  expect(params.min_p >= 0 && params.min_p <= 1, "min_p", "from 0 (no limit) to 1");
  expect(params.repetition_penalty >= 1e-3 && params.repetition_penalty <= 1e3,
         "repetition_penalty", "from 0.001 to 1000, where 1 is none");
  expect(params.top_k >= 0, "top_k", "0 (no limit) or more");
  expect(params.n_steps >= 0, "n_steps", "0 (no limit) or more");
  expect(params.max_seq_length >= 0, "max_seq_length", "0 (the file's) or more");
  expect(params.n_sinks >= -1 && params.n_sinks < slots, "n_sinks",
         "below the cache_size of " + std::to_string(slots) + ", or -1");
  expect(params.eviction == ANE_LLAMA_EVICT_SINKS || params.eviction == ANE_LLAMA_EVICT_KEYDIFF,
         "eviction", "ANE_LLAMA_EVICT_SINKS or ANE_LLAMA_EVICT_KEYDIFF");
  for (size_t index = 0; index < params.stop_count; ++index) {
    const char* stop = params.stop == nullptr ? nullptr : params.stop[index];
    expect(stop != nullptr && *stop != '\0' && is_utf8(stop), "stop",
           "a UTF-8 text that is not empty");
  }
  if (params.n_sinks < 0) params.n_sinks = std::min(4, slots / 4);
}

void Model::generate(std::string_view prompt, ane_llama_params params,
                     const Callback& callback) try {
  settle(params);
  if (params.max_seq_length == 0)
    params.max_seq_length = static_cast<int32_t>(signature_.max_seq_length);
  run(tokenizer_->encode_prompt(prompt), params, callback);
} catch (const Damage& how) {
  throw damaged(how);
}

void Model::chat(const std::vector<Message>& messages, ane_llama_params params,
                 const Callback& callback) try {
  settle(params);
  auto [ids, pinned] = encode_chat(chat_format_, *tokenizer_, messages);
  // Beyond three quarters of the cache, a conversation has no room left beside it.
  if (const size_t slots = signature_.cache_size; 4 * pinned > 3 * slots) {
    throw Error(ANE_LLAMA_TOO_LONG, "the system prompt has " + std::to_string(pinned) +
                                        " tokens, and a cache_size of " + std::to_string(slots) +
                                        " can pin " + std::to_string(3 * slots / 4) +
                                        ". Shorten it, or export with a larger `--cache_size`.");
  }
  params.n_sinks = std::max(params.n_sinks, static_cast<int32_t>(pinned));
  // A conversation slides on for ever unless the caller limits it; each reply has an end.
  if (params.n_steps == 0 && params.max_seq_length == 0)
    params.n_steps = static_cast<int32_t>(signature_.max_seq_length);
  run(std::move(ids), params, callback);
} catch (const Damage& how) {
  throw damaged(how);
}

void Model::run(Ids prompt, const ane_llama_params& params, const Callback& callback) {
  if (prompt.empty()) {
    throw Error(
        ANE_LLAMA_BAD_ARGUMENT,
        "the prompt has 0 tokens, and this model needs at least 1: it uses no BOS. Give a prompt.");
  }
  if (params.max_seq_length > 0 && prompt.size() >= static_cast<size_t>(params.max_seq_length)) {
    throw Error(ANE_LLAMA_TOO_LONG,
                "the prompt comes to " + std::to_string(prompt.size()) +
                    " tokens, and max_seq_length is " + std::to_string(params.max_seq_length) +
                    ". Shorten it, or raise max_seq_length: that needs no new export.");
  }
  require(
      static_cast<size_t>(*std::max_element(prompt.begin(), prompt.end())) < tokenizer_->vocab_size,
      "its tokenizer lacks an id");
  Reply reply(*tokenizer_, prompt, {params.stop, params.stop + params.stop_count},
              expected_tokens(params));
  Generation result;
  result.prompt = std::move(prompt);
  bool wanted = true;
  decoder_->decode(params,
                   {[&](int32_t token) { return reply.push(token); },
                    [&] { return wanted = callback(reply.take()); }},
                   result);
  reply.finish();
  if (const std::string& rest = reply.take(); wanted && !rest.empty()) callback(rest);
  result.text = std::move(reply.text);
  last = std::move(result);
}

}  // namespace ane_llama
