// A file with its tokenizer: text in, text out.
#pragma once

#include <optional>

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

  void generate(std::string_view prompt, ane_llama_params params, const Callback& callback);
  void chat(const std::vector<Message>& messages, ane_llama_params params,
            const Callback& callback);

  Generation last;

 private:
  void settle(ane_llama_params& params) const;
  void run(Ids prompt, const ane_llama_params& params, const Callback& callback);
  Error damaged(const Damage& how) const;

  std::string path_, chat_format_;
  Signature signature_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<Decoder> decoder_;
};

}  // namespace ane_llama
