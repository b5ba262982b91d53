#include "text/chat.h"

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <sstream>

#include "text/unicode.h"

namespace ane_llama {
namespace {

// U+FDD1. Between two of them stands a format for today's date.
constexpr std::string_view kDateMark = "\xEF\xB7\x91";

Error cannot_chat(const std::string& why) {
  return {ANE_LLAMA_UNSUPPORTED,
          why + " Render the conversation yourself and give it as a prompt, or chat from Python."};
}

Error special_rules_for(const std::string& what) {
  return cannot_chat("the chat template has rules of its own for " + what + " message.");
}

std::string dated(const Json& stored) {
  const std::time_t now = std::time(nullptr);
  std::tm today = {};
  localtime_r(&now, &today);
  std::ostringstream text;
  text.imbue(std::locale::classic());
  std::string_view rest = stored.text();
  for (bool is_format = false; !rest.empty(); is_format = !is_format) {
    const std::string run(rest.substr(0, rest.find(kDateMark)));
    if (is_format) {
      text << std::put_time(&today, run.c_str());
    } else {
      text << run;
    }
    rest.remove_prefix(std::min(run.size() + kDateMark.size(), rest.size()));
  }
  return text.str();
}

void check_content(const Message& message, const Json& rules) {
  const std::string role(message.role);
  if (rules.is_null()) {
    throw cannot_chat("this runner cannot give the chat template a " + role + " message.");
  }
  const std::string_view bare = trimmed_right(trimmed_left(message.content));
  if (bare != message.content && rules["edges"].is("refused")) {
    throw special_rules_for("white space around a " + role);
  }
  if (bare.empty() && !rules["may_be_empty"].flag().value_or(false)) {
    throw special_rules_for("an empty " + role);
  }
  for (const Json& trigger : rules["triggers"].items()) {
    if (message.content.find(trigger.text()) == std::string_view::npos) continue;
    throw special_rules_for(std::string(trigger.text()) + " in a " + role);
  }
}

// A message as the template prints it, with its special tokens escaped.
struct Content {
  std::string text;
  std::string trimmed_end;  // the white space that the template took off its end
};

Content content_of(const Message& message, const Json& turns, const Tokenizer& tokenizer) {
  const std::string escaped = tokenizer.escape(message.content);
  const Json rules = turns["roles"][std::string(message.role).c_str()];
  check_content(message, rules);
  if (!rules["edges"].is("trimmed")) return {escaped, ""};
  const std::string_view from_first_word = trimmed_left(escaped);
  const std::string_view bare = trimmed_right(from_first_word);
  return {std::string(bare), std::string(from_first_word.substr(bare.size()))};
}

void check_order(const std::vector<Message>& messages, size_t first_user) {
  bool users_turn = true;
  bool in_order = true;
  for (size_t index = first_user; index < messages.size(); ++index) {
    if (messages[index].role != (users_turn ? "user" : "assistant")) in_order = false;
    users_turn = !users_turn;
  }
  if (in_order && !users_turn) return;
  throw Error(ANE_LLAMA_BAD_ARGUMENT,
              R"(after any "system" message, the roles must be "user" and "assistant" in turn, )"
              R"(from "user" to "user".)");
}

Json parse_turns(std::string_view format) {
  if (format.empty()) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                "the file holds no chat format. Its model has no chat template, or an earlier "
                "release exported it: export it again, or use a plain prompt.");
  }
  Json turns = Json::parse(format);
  if (turns.has("problem")) throw cannot_chat(std::string(turns["problem"].text()));
  return turns;
}

size_t shared_length(const Ids& some, const Ids& others) {
  const auto ends = std::mismatch(some.begin(), some.end(), others.begin(), others.end());
  return ends.first - some.begin();
}

}  // namespace

Conversation encode_chat(std::string_view format, const Tokenizer& tokenizer,
                         const std::vector<Message>& messages) {
  const Json turns = parse_turns(format);
  const bool has_system = !messages.empty() && messages[0].role == "system";
  const size_t first_user = has_system ? 1 : 0;
  check_order(messages, first_user);

  std::string opening;  // the text before the first user message
  if (has_system) {
    const Content system = content_of(messages[0], turns, tokenizer);
    opening = dated(turns["before_system"]) + system.text + dated(turns["after_system"]);
  } else {
    opening = dated(turns["start"]);
  }
  std::string text = opening;
  std::string history;
  for (size_t index = first_user; index + 1 < messages.size(); ++index) {
    const Content content = content_of(messages[index], turns, tokenizer);
    text += content.text;
    if (index + 2 == messages.size()) history = text + content.trimmed_end;
    text += dated(turns[messages[index].role == "user" ? "after_user" : "after_assistant"]);
  }
  text += content_of(messages.back(), turns, tokenizer).text + dated(turns["prompt"]);

  const auto encode = [&tokenizer](const std::string& from_start) {
    return tokenizer.with_bos(tokenizer.encode_escaped(from_start));
  };
  Conversation conversation;
  conversation.ids = encode(text);
  if (!history.empty()) conversation.history = shared_length(encode(history), conversation.ids);

  const Ids opening_ids = encode(opening);
  const Json unpinned = turns[has_system ? "unpinned_after_system" : "unpinned"];
  const size_t user_header = std::min<size_t>(unpinned.integer(0, INT32_MAX), opening_ids.size());
  conversation.pinned =
      std::min(opening_ids.size() - user_header, shared_length(opening_ids, conversation.ids));
  return conversation;
}

}  // namespace ane_llama
