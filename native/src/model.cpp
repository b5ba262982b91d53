#include "model.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "params.h"
#include "step/saved_prompt.h"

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

Tables usable_digest(const Bytes& stored, const std::string& path) {
  if (stored.size == 0) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                path + " carries no tokenizer. Export it again with `--tokenizer`.");
  }
  Tables digest(stored);
  if (!digest.fields.has("problem")) return digest;
  throw Error(ANE_LLAMA_UNSUPPORTED,
              "the tokenizer uses " + std::string(digest.fields["problem"].text()) +
                  ", which this runner lacks. Export with the model's tokenizer.model as "
                  "--tokenizer, or run the file from Python.");
}

// Narrows the tools to those that may be called.
ReplyRules rules_of(const Request& request) {
  ReplyRules rules;
  rules.schema = request.schema;
  const std::string& choice = request.tool_choice;
  rules.must_call = choice != "auto" && choice != "none";
  if (choice == "none") return rules;
  for (const Json& tool : request.chat ? request.chat->tools : std::vector<Json>()) {
    const Json function = function_of(tool);
    const bool is_meant = !rules.must_call || choice == "required" || function["name"].is(choice);
    if (is_meant) rules.functions.push_back(function);
  }
  if (rules.must_call && rules.functions.empty()) {
    throw bad_argument("tool_choice asks for a function that is not among the tools.");
  }
  return rules;
}

}  // namespace

Model::Model(std::string path, const Reader& read, const EngineFactory& open_engine,
             std::unique_ptr<Model> draft_model)
    : path_(std::move(path)), draft_model_(std::move(draft_model)) {
  try {
    open(read(path_), open_engine);
  } catch (const Damage& how) {
    throw damaged(how);
  }
}

void Model::open(Contents contents, const EngineFactory& open_engine) {
  signature_ = std::move(contents.signature);
  fingerprint_ = std::move(contents.fingerprint);
  if (!contents.chat.empty()) chat_format_ = Json::parse(contents.chat);
  has_tools_ = takes_tools(chat_format_);
  tokenizer_ =
      std::make_unique<Tokenizer>(usable_digest(contents.digest, path_), signature_.vocab_size);
  NgramTable table(Tables(contents.drafter), signature_.vocab_size);
  if (draft_model_) check_draft_model();

  Ids stop_ids = signature_.stop_ids;
  stop_ids.insert(stop_ids.end(), tokenizer_->stop_ids.begin(), tokenizer_->stop_ids.end());
  const size_t vocab_size = std::min(tokenizer_->vocab_size, signature_.vocab_size);
  decoder_ = std::make_unique<Decoder>(signature_, open_engine(path_, signature_), std::move(table),
                                       std::move(stop_ids), vocab_size);
  if (draft_model_) decoder_->draft_with(*draft_model_->decoder_);
}

void Model::check_draft_model() const {
  constexpr std::string_view kSampleText = "Drafts need 12 ids that mean the same: größer, 小さい.";
  if (draft_model_->tokenize(kSampleText, false) == tokenize(kSampleText, false)) return;
  throw bad_argument("the draft model " + draft_model_->path_ +
                     " has another vocabulary than the model. Give a smaller model of the same "
                     "family as `draft_model`, or leave that out.");
}

Error Model::damaged(const Damage& how) const {
  return {ANE_LLAMA_BAD_FILE,
          path_ + " is damaged: " + how.what() + ". Copy it again, or export it again."};
}

Ids Model::tokenize(std::string_view text, bool is_prompt) const try {
  if (is_prompt) return tokenizer_->encode_prompt(text);
  return tokenizer_->encode_escaped(tokenizer_->escape(text));
} catch (const Damage& how) {
  throw damaged(how);
}

std::string Model::detokenize(const Ids& ids) const try {
  Speller speller(*tokenizer_, {});
  SpelledText spelled;
  for (const int32_t id : ids) {
    if (static_cast<size_t>(id) >= std::max(tokenizer_->vocab_size, signature_.vocab_size)) {
      throw bad_argument("this model has no token " + std::to_string(id) + ". Use its own ids.");
    }
    speller.push(id, spelled);
  }
  speller.flush(spelled);
  std::string text;
  spelled.append_shown(0, spelled.size(), text);
  return text;
} catch (const Damage& how) {
  throw damaged(how);
}

void Model::reset() {
  decoder_->manager().reset();
  if (draft_model_) draft_model_->decoder_->manager().reset();
  last_ = {};
}

void Model::save_state(const std::string& path) {
  SavedPrompts{signature_, fingerprint_, decoder_->manager()}.save(path);
  saved_ = {path, decoder_->manager().ids()};
}

void Model::load_state(const std::string& path) {
  SavedPrompts{signature_, fingerprint_, decoder_->manager()}.load(path);
  saved_ = {path, decoder_->manager().ids()};
  last_ = {};
}

// A failure here is no reason to lose the reply.
void Model::save_prompt(const std::string& path, Generation& result) {
  const Ids& ids = result.prompt;
  const bool has_it = saved_.path == path && saved_.ids.size() >= ids.size() &&
                      std::equal(ids.begin(), ids.end(), saved_.ids.begin());
  try {
    if (!has_it || access(path.c_str(), F_OK) != 0) save_state(path);
  } catch (const Error& error) {
    result.warning = std::string("the prompt is not saved: ") + error.what();
  }
}

void Model::respond(const Request& request, const Callback& callback) try {
  ane_llama_params params = resolved(request.params, signature_);
  ReplyRules rules = rules_of(request);
  if (!request.save_prompt.empty()) check_may_save_prompt(request.save_prompt);
  Ids ids =
      request.chat ? chat_ids(*request.chat, params, rules) : prompt_ids(request.prompt, params);
  run(std::move(ids), request, params, rules, callback);
} catch (const Damage& how) {
  throw damaged(how);
}

Ids Model::prompt_ids(std::string_view prompt, ane_llama_params& params) const {
  if (params.max_seq_length == 0) {
    params.max_seq_length = static_cast<int32_t>(signature_.max_seq_length);
  }
  Ids ids = tokenizer_->encode_prompt(prompt);
  check_length(ids, params);
  return ids;
}

// A conversation slides on for ever unless the caller limits it, so the file's limit is not used.
Ids Model::chat_ids(Chat chat, ane_llama_params& params, ReplyRules& rules) const {
  // Tools that may not be called are left out, unless earlier calls need them.
  const auto has_calls = [](const Message& message) { return !message.calls.empty(); };
  chat.may_call = !rules.functions.empty();
  if (!chat.may_call && std::none_of(chat.messages.begin(), chat.messages.end(), has_calls)) {
    chat.tools.clear();
  }
  Conversation conversation = encode_chat(chat_format_, *tokenizer_, chat);
  check_pinned(conversation.pinned);
  check_length(conversation.ids, params);
  params.n_sinks = std::max(params.n_sinks, static_cast<int32_t>(conversation.pinned));
  const int32_t room = room_for_a_reply(conversation, params);
  if (params.n_steps == 0) params.n_steps = room;
  if (!rules.functions.empty()) {
    rules.call_forms = std::move(conversation.call_forms);
    rules.end_tag = std::move(conversation.end_tag);
  }
  return std::move(conversation.ids);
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

void Model::run(Ids prompt, const Request& request, const ane_llama_params& params,
                const ReplyRules& rules, const Callback& callback) {
  const size_t highest_id = *std::max_element(prompt.begin(), prompt.end());
  require(highest_id < tokenizer_->vocab_size, "its tokenizer lacks an id");
  const ThinkTags think(*tokenizer_, prompt, request.chat.has_value());
  Reply reply(*tokenizer_, prompt, stop_texts(params, signature_, rules.binds_answer()), think,
              expected_tokens(params));
  std::optional<Steering> steering;
  if (rules.binds_answer() || !rules.functions.empty()) {
    steering.emplace(rules, *tokenizer_, prompt, think, decoder_->stop_ids(),
                     decoder_->vocab_size());
  }
  const auto take = [&](bool is_over) -> const Fragment& {
    return reply.take(steering ? steering->calls_start(is_over) : std::nullopt);
  };

  Generation result;
  result.prompt = std::move(prompt);
  bool is_wanted = true;
  Listener listener;
  listener.ends_text = [&reply](int32_t token) { return reply.push(token); };
  listener.goes_on = [&] { return is_wanted = callback(take(/*is_over=*/false)); };
  if (!request.save_prompt.empty()) {
    listener.after_prompt = [&] { save_prompt(request.save_prompt, result); };
  }
  listener.constraint = steering ? &*steering : nullptr;
  decoder_->decode(params, listener, result);

  reply.finish();
  const Fragment& rest = take(/*is_over=*/true);
  if (is_wanted && !(rest.text.empty() && rest.reasoning.empty())) callback(rest);
  std::vector<Call> calls = steering ? steering->calls() : std::vector<Call>();
  for (size_t index = 0; index < calls.size(); ++index) {
    calls[index].id = new_call_id(calls[index], result.prompt.size() + index);
  }
  result.tool_calls = calls_as_json(calls);
  result.text = std::move(reply.whole.text);
  result.reasoning = std::move(reply.whole.reasoning);
  last_ = std::move(result);
}

}  // namespace ane_llama
