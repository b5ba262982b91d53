#include "text/chat.h"

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <sstream>

#include "text/unicode.h"

namespace ane_llama {
namespace {

Error cannot_chat(const std::string& why) {
  return {ANE_LLAMA_UNSUPPORTED,
          why + " Render the conversation yourself and give it as a prompt, or chat from Python."};
}

// Between two U+FDD1 stands a format for today's date.
std::string dated(const Json& stored) {
  const std::string_view mark = "\xEF\xB7\x91";
  const std::time_t now = std::time(nullptr);
  std::tm today = {};
  localtime_r(&now, &today);
  std::ostringstream text;
  text.imbue(std::locale::classic());
  bool is_format = false;
  for (std::string_view rest = stored.text(); !rest.empty(); is_format = !is_format) {
    const std::string run(rest.substr(0, rest.find(mark)));
    is_format ? text << std::put_time(&today, run.c_str()) : text << run;
    rest.remove_prefix(std::min(run.size() + mark.size(), rest.size()));
  }
  return text.str();
}

std::string content_of(const Message& message, const Json& format, const Tokenizer& tokenizer) {
  const std::string role(message.role), text = tokenizer.escape(message.content);
  const Json rules = format["roles"][role.c_str()];
  if (rules.is_null())
    throw cannot_chat("this runner cannot give the chat template a " + role + " message.");
  const std::string_view bare = trimmed_right(trimmed_left(text));
  if (bare != text && rules["edges"].is("refused")) {
    throw cannot_chat("the chat template has rules of its own for white space around a " + role +
                      " message.");
  }
  if (bare.empty() && !rules["may_be_empty"].flag().value_or(false)) {
    throw cannot_chat("the chat template has rules of its own for an empty " + role + " message.");
  }
  for (const Json& trigger : rules["triggers"].items()) {
    if (message.content.find(trigger.text()) == std::string_view::npos) continue;
    throw cannot_chat("the chat template has rules of its own for " + std::string(trigger.text()) +
                      " in a " + role + " message.");
  }
  return rules["edges"].is("trimmed") ? std::string(bare) : text;
}

void check_order(const std::vector<Message>& messages, size_t first) {
  bool sound = (messages.size() - first) % 2 == 1;
  for (size_t index = first; index < messages.size(); ++index) {
    sound &= messages[index].role == ((index - first) % 2 == 0 ? "user" : "assistant");
  }
  if (sound) return;
  throw Error(
      ANE_LLAMA_BAD_ARGUMENT,
      R"(after any "system" message, the roles must be "user" and "assistant" in turn, from "user" to "user".)");
}

}  // namespace

Conversation encode_chat(std::string_view format, const Tokenizer& tokenizer,
                         const std::vector<Message>& messages) {
  if (format.empty()) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                "the file holds no chat format. Its model has no chat template, or an earlier " +
                    std::string("release exported it: export it again, or use a plain prompt."));
  }
  const Json turns = Json::parse(format);
  if (turns.has("problem")) throw cannot_chat(std::string(turns["problem"].text()));
  const size_t first = !messages.empty() && messages[0].role == "system" ? 1 : 0;
  check_order(messages, first);

  std::string text = first == 0 ? dated(turns["start"]) : content_of(messages[0], turns, tokenizer);
  if (first > 0) text = dated(turns["before_system"]) + text + dated(turns["after_system"]);
  const Ids opening = tokenizer.with_bos(tokenizer.encode_escaped(text));
  for (size_t index = first; index < messages.size(); ++index) {
    const char* after = index + 1 == messages.size()     ? "prompt"
                        : messages[index].role == "user" ? "after_user"
                                                         : "after_assistant";
    text += content_of(messages[index], turns, tokenizer) + dated(turns[after]);
  }
  Ids ids = tokenizer.with_bos(tokenizer.encode_escaped(text));
  const size_t header =
      turns[first == 0 ? "unpinned" : "unpinned_after_system"].integer(0, INT32_MAX);
  const size_t shared =
      std::mismatch(opening.begin(), opening.end(), ids.begin(), ids.end()).first - opening.begin();
  return {std::move(ids), std::min(opening.size() - std::min(header, opening.size()), shared)};
}

}  // namespace ane_llama
