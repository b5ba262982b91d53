// A file with its tokenizer: text in, text out. ane_llama/runtime/model.py is the reference.
#pragma once

#include <memory>

#include "decoder.h"
#include "file/container.h"
#include "text/chat.h"

namespace ane_llama {

class Model {
 public:
  using Reader = std::function<Contents(const std::string& path)>;
  using EngineFactory =
      std::function<std::unique_ptr<Engine>(const std::string& path, const Signature&)>;
  using Callback = std::function<bool(const std::string&)>;

  Model(std::string path, const Reader& read, const EngineFactory& open_engine);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  void generate(std::string_view prompt, const ane_llama_params& given, const Callback& callback);
  void chat(const std::vector<Message>& messages, const ane_llama_params& given,
            const Callback& callback);

  const Signature& signature() const { return signature_; }
  const Generation& last() const { return last_; }

 private:
  void open(Contents contents, const EngineFactory& open_engine);
  void check_pinned(size_t pinned) const;
  // The most new tokens that cannot evict any of the question.
  int32_t room_for_a_reply(const Conversation& conversation, const ane_llama_params& params) const;
  void run(Ids prompt, const ane_llama_params& params, const Callback& callback);
  Error damaged(const Damage& how) const;

  std::string path_;
  std::string chat_format_;
  Signature signature_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<Decoder> decoder_;
  Generation last_;
};

}  // namespace ane_llama
