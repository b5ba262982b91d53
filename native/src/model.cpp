#include "model.h"

#include <algorithm>
#include <utility>

#include "params.h"
#include "text/reply.h"

namespace ane_llama {
namespace {

constexpr double kPinnedShare = 0.75;  // of the cache, at most: beyond it a chat has no room

void check_length(const Ids& prompt, const ane_llama_params& params) {
  if (prompt.empty()) {
    throw Error(ANE_LLAMA_BAD_ARGUMENT,
                "the prompt has 0 tokens, and this model needs at least 1: it uses no BOS. "
                "Give a `prompt`.");
  }
  const size_t limit = params.max_seq_length;
  if (limit == 0 || prompt.size() < limit) return;
  throw Error(ANE_LLAMA_TOO_LONG,
              "the prompt comes to " + std::to_string(prompt.size()) +
                  " tokens, and max_seq_length is " + std::to_string(limit) +
                  ". Shorten it, or raise `max_seq_length`: that needs no new export.");
}

}  // namespace

Model::Model(std::string path, const Reader& read, const EngineFactory& open_engine)
    : path_(std::move(path)) {
  try {
    open(read(path_), open_engine);
  } catch (const Damage& how) {
    throw damaged(how);
  }
}

void Model::open(Contents contents, const EngineFactory& open_engine) {
  signature_ = std::move(contents.signature);
  chat_format_ = std::move(contents.chat);
  if (contents.tokenizer.empty()) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                path_ + " carries no tokenizer. Export it again with `--tokenizer`.");
  }
  // Each part's bytes are freed before the network loads, to keep the peak of memory low.
  tokenizer_ = std::make_unique<Tokenizer>(contents.tokenizer, signature_.vocab_size);
  contents.tokenizer.clear();
  NgramTable table;
  if (!contents.drafter.empty()) table = NgramTable(contents.drafter, signature_.vocab_size);
  contents.drafter.clear();

  Ids stop_ids = signature_.stop_ids;
  stop_ids.insert(stop_ids.end(), tokenizer_->stop_ids.begin(), tokenizer_->stop_ids.end());
  const size_t vocab_size = std::min(tokenizer_->vocab_size, signature_.vocab_size);
  decoder_ = std::make_unique<Decoder>(signature_, open_engine(path_, signature_), std::move(table),
                                       std::move(stop_ids), vocab_size);
}

Error Model::damaged(const Damage& how) const {
  return {ANE_LLAMA_BAD_FILE,
          path_ + " is damaged: " + how.what() + ". Copy it again, or export it again."};
}

void Model::generate(std::string_view prompt, const ane_llama_params& given,
                     const Callback& callback) try {
  ane_llama_params params = resolved(given, signature_);
  if (params.max_seq_length == 0) {
    params.max_seq_length = static_cast<int32_t>(signature_.max_seq_length);
  }
  Ids ids = tokenizer_->encode_prompt(prompt);
  check_length(ids, params);
  run(std::move(ids), params, callback);
} catch (const Damage& how) {
  throw damaged(how);
}

// A conversation slides on for ever unless the caller limits it, so the file's limit is not used.
void Model::chat(const std::vector<Message>& messages, const ane_llama_params& given,
                 const Callback& callback) try {
  ane_llama_params params = resolved(given, signature_);
  Conversation conversation = encode_chat(chat_format_, *tokenizer_, messages);
  check_pinned(conversation.pinned);
  check_length(conversation.ids, params);
  params.n_sinks = std::max(params.n_sinks, static_cast<int32_t>(conversation.pinned));
  const int32_t room = room_for_a_reply(conversation, params);
  if (params.n_steps == 0) params.n_steps = room;
  run(std::move(conversation.ids), params, callback);
} catch (const Damage& how) {
  throw damaged(how);
}

void Model::check_pinned(size_t pinned) const {
  const size_t cache_size = signature_.cache_size;
  const auto most = static_cast<size_t>(kPinnedShare * static_cast<double>(cache_size));
  if (pinned <= most) return;
  throw Error(ANE_LLAMA_TOO_LONG, "the system prompt has " + std::to_string(pinned) +
                                      " tokens, and a cache_size of " + std::to_string(cache_size) +
                                      " can pin " + std::to_string(most) +
                                      ". Shorten it, or export with `cache_size` " +
                                      std::to_string(2 * pinned) + " or more.");
}

int32_t Model::room_for_a_reply(const Conversation& conversation,
                                const ane_llama_params& params) const {
  const auto cache_size = static_cast<int64_t>(signature_.cache_size);
  const auto length = static_cast<int64_t>(conversation.ids.size());
  const auto history = static_cast<int64_t>(conversation.history);
  const auto window = static_cast<int64_t>(decoder_->sure_window(params));
  const int64_t n_sinks = params.n_sinks;
  const int64_t question = length - std::max(history, n_sinks);
  // Whatever the rule of eviction, nothing goes before the cache is full.
  const int64_t room = std::max(window - question, cache_size - length);
  if (room > 0) return static_cast<int32_t>(room);

  const bool fits_a_ring = question < cache_size - n_sinks;
  const char* ways = fits_a_ring ? "Shorten it, leave out earlier turns, or use `eviction=sinks`."
                                 : "Shorten it, or export with a larger `cache_size`.";
  throw Error(ANE_LLAMA_TOO_LONG,
              "the last turn has " + std::to_string(question) + " tokens. Beside " +
                  std::to_string(n_sinks) + " pinned ones, a cache_size of " +
                  std::to_string(cache_size) + " is sure to hold " + std::to_string(window) +
                  ", which must take the reply too. " + ways);
}

void Model::run(Ids prompt, const ane_llama_params& params, const Callback& callback) {
  const size_t highest_id = *std::max_element(prompt.begin(), prompt.end());
  require(highest_id < tokenizer_->vocab_size, "its tokenizer lacks an id");
  Reply reply(*tokenizer_, prompt, stop_texts(params, signature_), expected_tokens(params));
  bool is_wanted = true;
  Listener listener;
  listener.ends_text = [&reply](int32_t token) { return reply.push(token); };
  listener.goes_on = [&] {
    is_wanted = callback(reply.take());
    return is_wanted;
  };

  Generation result;
  result.prompt = std::move(prompt);
  decoder_->decode(params, listener, result);
  reply.finish();
  const std::string& rest = reply.take();
  if (is_wanted && !rest.empty()) callback(rest);
  result.text = std::move(reply.text);
  last_ = std::move(result);
}

}  // namespace ane_llama
