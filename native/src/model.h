// A file with its tokenizer: text in, text out. ane_llama/runtime/model.py is the reference.
#pragma once

#include <memory>

#include "decoder.h"
#include "file/container.h"
#include "grammar/steering.h"
#include "text/chat.h"
#include "text/reply.h"

namespace ane_llama {

struct Request {
  ane_llama_params params;
  std::string prompt = {};  // unless it is a chat
  std::optional<Chat> chat = {};
  Json schema = {};
  std::string tool_choice = "auto";
  std::string save_prompt = {};  // a path, or empty
};

class Model {
 public:
  using Reader = std::function<Contents(const std::string& path)>;
  using EngineFactory =
      std::function<std::unique_ptr<Engine>(const std::string& path, const Signature&)>;
  using Callback = std::function<bool(const Fragment&)>;

  Model(std::string path, const Reader& read, const EngineFactory& open_engine,
        std::unique_ptr<Model> draft_model = nullptr);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  void respond(const Request& request, const Callback& callback);
  void reset();
  void save_state(const std::string& path);
  void load_state(const std::string& path);
  // These two may run beside any other call.
  Ids tokenize(std::string_view text, bool is_prompt) const;
  std::string detokenize(const Ids& ids) const;

  const Signature& signature() const { return signature_; }
  const std::string& fingerprint() const { return fingerprint_; }
  bool has_chat() const { return takes_chats(chat_format_); }
  bool has_tools() const { return has_tools_; }
  const Generation& last() const { return last_; }

 private:
  void open(Contents contents, const EngineFactory& open_engine);
  void check_draft_model() const;
  void check_pinned(size_t pinned) const;
  // The most new tokens that cannot evict any of the question.
  int32_t room_for_a_reply(const Conversation& conversation, const ane_llama_params& params) const;
  // These fill in the defaults that depend on the prompt.
  Ids prompt_ids(std::string_view prompt, ane_llama_params& params) const;
  Ids chat_ids(Chat chat, ane_llama_params& params, ReplyRules& rules) const;
  void run(Ids prompt, const Request& request, const ane_llama_params& params,
           const ReplyRules& rules, const Callback& callback);
  void save_prompt(const std::string& path, Generation& result);
  Error damaged(const Damage& how) const;

  std::string path_;
  std::string fingerprint_;
  Json chat_format_;
  bool has_tools_ = false;
  Signature signature_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<Model> draft_model_;  // or null
  std::unique_ptr<Decoder> decoder_;
  Generation last_;
  struct {
    std::string path;
    Ids ids;
  } saved_;  // the prompt that was last saved or loaded
};

}  // namespace ane_llama
