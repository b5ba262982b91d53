// A conversation's ids, from the texts that the exporter found the chat template to put around each
// turn.
#pragma once

#include "text/tokenizer.h"

namespace ane_llama {

struct Message {
  std::string_view role, content;
};

struct Conversation {
  Ids ids;        // through the generation prompt
  size_t pinned;  // how many of them are the system part
};

// `format` is the file's ane_llama_chat.
Conversation encode_chat(std::string_view format, const Tokenizer& tokenizer,
                         const std::vector<Message>& messages);

}  // namespace ane_llama
