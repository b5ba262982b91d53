// A conversation's ids, from the texts that export found the chat template to put around each turn.
#pragma once

#include "text/tokenizer.h"

namespace ane_llama {

struct Message {
  std::string_view role;
  std::string_view content;
};

struct Conversation {
  Ids ids;             // through the generation prompt
  size_t pinned = 0;   // how many of them are the system part
  size_t history = 0;  // how many reach to the end of the last reply's text; 0 if there is none
};

// `format` is the file's ane_llama_chat.
Conversation encode_chat(std::string_view format, const Tokenizer& tokenizer,
                         const std::vector<Message>& messages);

}  // namespace ane_llama
