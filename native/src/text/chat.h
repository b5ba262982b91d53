// A conversation's ids, from the texts that export found the chat template to put around each turn.
#pragma once

#include "text/messages.h"

namespace ane_llama {

struct Conversation {
  Ids ids;             // through the generation prompt
  size_t pinned = 0;   // how many of them are the system part
  size_t history = 0;  // how many reach to the end of the last reply's text; 0 if there is none
  std::vector<CallForm> call_forms;  // that the model may write, the likeliest first
  std::string end_tag;               // which it may write after its calls
};

// `format` is the file's ane_llama_chat, or null.
bool takes_chats(const Json& format);
bool takes_tools(const Json& format);
Conversation encode_chat(const Json& format, const Tokenizer& tokenizer, const Chat& chat);

}  // namespace ane_llama
