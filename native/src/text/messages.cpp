#include "text/messages.h"

#include <set>

#include "text/unicode.h"

namespace ane_llama {
namespace {

// OpenAI's clients give the arguments as JSON in a text.
Call parse_call(const Json& stored, const std::string& where, size_t number) {
  const Json function = stored["function"];
  Json arguments = function["arguments"];
  if (arguments.is_text()) {
    arguments =
        Json::parse_argument(arguments.is("") ? "{}" : arguments.text(), "a call of " + where);
  }
  if (!function["name"].is_text() || !arguments.is_object()) {
    throw bad_argument(
        "a tool call of " + where +
        R"( needs a "function" with a "name", and a JSON object as its "arguments".)");
  }
  Call call{"", std::string(function["name"].text()), arguments};
  call.id = stored["id"].is_text() ? stored["id"].text() : new_call_id(call, number);
  return call;
}

Message parse_message(const Json& stored, size_t index) {
  const std::string where = "message " + std::to_string(index);
  const Json calls = stored["tool_calls"];
  if (!stored["role"].is_text()) throw bad_argument(where + R"( needs a "role".)");
  if (!calls.is_null() && !(calls.is_list() && stored["role"].is("assistant"))) {
    throw bad_argument(R"(the "tool_calls" of )" + where + " must be an assistant's list.");
  }
  if (!stored["content"].is_text() && !(stored["content"].is_null() && calls.is_list())) {
    throw bad_argument(where + R"( needs a text as its "content".)");
  }
  Message message{std::string(stored["role"].text()), std::string(stored["content"].text_or(""))};
  for (const Json& call : calls.items()) {
    message.calls.push_back(parse_call(call, where, index + message.calls.size()));
  }
  if (stored["tool_call_id"].is_text()) message.call_id = stored["tool_call_id"].text();
  return message;
}

void append_paragraph(std::string_view paragraph, std::string& text) {
  text.append(text.empty() ? "" : "\n\n").append(paragraph);
}

}  // namespace

std::vector<Message> parse_messages(const Json& list) {
  if (!list.is_list()) {
    throw bad_argument(
        R"(messages must be a list of ones like {"role": "user", "content": "Hi"}.)");
  }
  std::vector<Message> messages;
  for (const Json& stored : list.items())
    messages.push_back(parse_message(stored, messages.size()));
  return messages;
}

Json function_of(const Json& tool) { return tool.has("function") ? tool["function"] : tool; }

std::vector<Json> parse_tools(const Json& list) {
  constexpr const char* kToolsForm =
      R"(tools must be a list of ones like {"type": "function", "function": {"name": ..., )"
      R"("parameters": ...}}.)";
  if (!list.is_list()) throw bad_argument(kToolsForm);
  std::set<std::string_view> names;
  for (const Json& tool : list.items()) {
    const Json name = function_of(tool)["name"];
    if (!name.is_text() || trimmed_left(name.text()).empty()) throw bad_argument(kToolsForm);
    if (names.insert(name.text()).second) continue;
    throw bad_argument("tools has two named " + name.written() + ". Give each a name of its own.");
  }
  return list.items();
}

Chat with_tools_described(const Chat& chat) {
  Chat plain{{}, {}, chat.variables};
  std::vector<Message>& messages = plain.messages;
  const bool has_system = !chat.messages.empty() && chat.messages[0].role == "system";
  if (chat.may_call && !has_system) messages.push_back({"system", ""});
  for (const Message& message : chat.messages) {
    if (!chat.may_call && !message.calls.empty()) continue;
    const bool is_result = message.role == "tool";
    const bool joins = is_result && !messages.empty() && messages.back().role == "user";
    if (!joins) messages.push_back({is_result ? "user" : message.role, ""});
    std::string& content = messages.back().content;
    append_paragraph((is_result ? "The tool's result: " : "") + message.content, content);
    for (const Call& call : message.calls) {
      append_paragraph(R"({"name": )" + json_quoted(call.name) + R"(, "arguments": )" +
                           call.arguments.written() + "}",
                       content);
    }
  }
  if (!chat.may_call) return plain;
  std::string& system = messages[0].content;
  append_paragraph("You can call these tools:", system);
  for (const Json& tool : chat.tools) system += "\n" + function_of(tool).written();
  append_paragraph(R"(To call one, answer with only {"name": ..., "arguments": {...}}.)", system);
  return plain;
}

}  // namespace ane_llama
