// A conversation as a caller gives it.
#pragma once

#include "text/call_form.h"

namespace ane_llama {

struct Message {
  std::string role, content;
  std::vector<Call> calls = {};  // an assistant's
  std::string call_id = {};      // of a tool's result; empty for the next call that has none
};

struct Chat {
  std::vector<Message> messages;
  std::vector<Json> tools = {};
  Json variables = {};
  bool may_describe_tools = false;
  bool may_call = true;  // in its reply
};

// Both take OpenAI's JSON.
std::vector<Message> parse_messages(const Json& list);
std::vector<Json> parse_tools(const Json& list);
// A tool may also be given as its function alone.
Json function_of(const Json& tool);

// The same conversation for a template with no place for tools: they are described in the system
// prompt, calls are bare JSON, and results come from the user. Where no call may come, the model
// sees only the results, since it would copy an earlier call.
Chat with_tools_described(const Chat& chat);

}  // namespace ane_llama
