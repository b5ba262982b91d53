#include "text/chat.h"

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <sstream>

#include "text/unicode.h"

namespace ane_llama {
namespace {

// U+FDD1 to U+FDD4, in the stored texts.
constexpr std::string_view kDateMark = "\xEF\xB7\x91";  // on each side of a format for the date
constexpr std::string_view kNameMark = "\xEF\xB7\x92";
constexpr std::string_view kToolsMark = "\xEF\xB7\x93";
constexpr std::string_view kValueMark = "\xEF\xB7\x94";

// The kinds of part that a conversation has, as the stored joints name them.
constexpr char kUser = 'u';
constexpr char kAssistant = 'a';
constexpr char kBeforeCalls = 'x';
constexpr char kCalls = 'c';
constexpr char kResult = 'r';
constexpr char kEnd = '.';

Error cannot_chat(const std::string& why) {
  return {ANE_LLAMA_UNSUPPORTED,
          why + " Render the conversation yourself and give it as a prompt, or chat from Python."};
}

Error special_rules_for(const std::string& what) {
  return cannot_chat("the chat template has rules of its own for " + what + " message.");
}

std::string today_as(const std::string& format) {
  const std::time_t now = std::time(nullptr);
  std::tm today = {};
  localtime_r(&now, &today);
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::put_time(&today, format.c_str());
  return text.str();
}

bool has_variables(const Json& variant, const Json& given) {
  const auto members = given.members();
  const auto is_stored = [&variant](const auto& member) {
    const Json stored = variant["variables"][member.first];
    const Json& value = member.second;
    if (stored.is(kValueMark)) return value.is_text() && !value.is("");
    return !stored.is_null() && stored.written() == value.written();
  };
  return variant["variables"].members().size() == members.size() &&
         std::all_of(members.begin(), members.end(), is_stored);
}

// Null if none is stored.
Json variant_for(const Json& format, bool with_tools, const Json& variables) {
  if (!with_tools && variables.members().empty()) return format;
  for (const Json& variant : format["variants"].items()) {
    if (variant.has("tools") == with_tools && has_variables(variant, variables)) return variant;
  }
  return {};
}

Error unknown_variables(const Json& format, const Json& variables) {
  std::string stored;
  for (const Json& variant : format["variants"].items()) {
    if (variant.has("tools")) continue;
    append_item(replaced(variant["variables"].written(), kValueMark, "any text"), stored);
  }
  return cannot_chat("the file holds no chat format for the template variables " +
                     variables.written() + ". It holds " + (stored.empty() ? "none" : stored) +
                     ".");
}

void check_order(const std::vector<Message>& messages, size_t first_user) {
  std::string_view wanted = "user";
  bool in_order = true;
  size_t open_calls = 0;
  for (size_t index = first_user; index < messages.size(); ++index) {
    const Message& message = messages[index];
    in_order = in_order && message.role == wanted;
    open_calls += message.calls.size();
    if (message.role == "tool" && open_calls > 0) --open_calls;
    wanted = message.role == "assistant" ? "user" : "assistant";
    if (open_calls > 0) wanted = "tool";
  }
  if (in_order && wanted == "assistant") return;
  throw bad_argument(
      R"(after any "system" message, the roles must be "user" and "assistant" in )"
      R"(turn, from "user" to "user". After calls comes a "tool" message for each.)");
}

size_t shared_length(const Ids& some, const Ids& others) {
  const auto ends = std::mismatch(some.begin(), some.end(), others.begin(), others.end());
  return ends.first - some.begin();
}

// Writes one conversation with one variant of the stored texts.
class ChatWriter {
 public:
  ChatWriter(const Json& format, Json variant, const Tokenizer& tokenizer, const Chat& chat)
      : format_(format), variant_(std::move(variant)), tokenizer_(tokenizer), chat_(chat) {}

  Conversation run() const {
    const std::vector<Message>& messages = chat_.messages;
    const bool has_system = !messages.empty() && messages[0].role == "system";
    check_order(messages, has_system ? 1 : 0);
    const std::string system = has_system ? text_part(messages[0]).text : "";
    const std::string opening =
        has_system ? filled(variant_["before_system"]) + system + filled(variant_["after_system"])
                   : filled(variant_["start"]);
    const std::vector<Part> parts = parts_from(has_system ? 1 : 0);
    size_t last_user = parts.size() - 1;
    while (parts[last_user].kind != kUser) --last_user;

    std::string text = opening;
    std::string history;
    for (size_t index = 0; index + 1 < parts.size(); ++index) {
      text += parts[index].text;
      if (index + 1 == last_user) history = text + parts[index].trimmed_end;
      text += joint(parts[index], parts[index + 1], index >= last_user);
    }
    Conversation conversation;
    conversation.ids = encode(text);
    if (!history.empty()) conversation.history = shared_length(encode(history), conversation.ids);

    const Ids opening_ids = encode(opening);
    const Json unpinned = variant_[has_system ? "unpinned_after_system" : "unpinned"];
    const size_t user_header = std::min(unpinned.count(), opening_ids.size());
    conversation.pinned =
        std::min(opening_ids.size() - user_header, shared_length(opening_ids, conversation.ids));
    return conversation;
  }

 private:
  struct Part {
    char kind;
    std::string text = {};         // as the template prints it, with its special tokens escaped
    std::string trimmed_end = {};  // the white space that the template took off its end
    const Call* call = nullptr;    // that a result answers
  };

  Ids encode(const std::string& from_start) const {
    return tokenizer_.with_bos(tokenizer_.encode_escaped(from_start));
  }

  void check_content(const Message& message, const Json& rules) const {
    const std::string& role = message.role;
    const std::vector<Json> taken = variant_["takes"].items();
    const auto is_role = [&role](const Json& other) { return other.is(role); };
    if (rules.is_null() || (!taken.empty() && std::none_of(taken.begin(), taken.end(), is_role))) {
      throw cannot_chat("this runner cannot give the chat template a " + role + " message.");
    }
    const std::string_view bare = trimmed_right(trimmed_left(message.content));
    if (bare != message.content && rules["edges"].is("refused")) {
      throw special_rules_for("white space around a " + role);
    }
    if (bare.empty() && !rules["may_be_empty"].is_true())
      throw special_rules_for("an empty " + role);
    for (const Json& trigger : rules["triggers"].items()) {
      if (message.content.find(trigger.text()) == std::string::npos) continue;
      throw special_rules_for(std::string(trigger.text()) + " in a " + role);
    }
  }

  Part text_part(const Message& message) const {
    const std::string escaped = tokenizer_.escape(message.content);
    const Json rules = format_["roles"][message.role];
    check_content(message, rules);
    const char kind = message.calls.empty() ? message.role[0] : kBeforeCalls;
    if (!rules["edges"].is("trimmed")) return {kind, escaped};
    const std::string_view from_first_word = trimmed_left(escaped);
    const std::string_view bare = trimmed_right(from_first_word);
    return {kind, std::string(bare), std::string(from_first_word.substr(bare.size()))};
  }

  Part result_part(const Message& message, const std::vector<Call>& calls, size_t number) const {
    const auto is_answered = [&message](const Call& call) { return call.id == message.call_id; };
    const auto named = std::find_if(calls.begin(), calls.end(), is_answered);
    const bool is_quoted = variant_["tools"]["escapes_results"].is_true();
    const std::string text = is_quoted ? CallForm().spelled_key(message.content) : message.content;
    return {kResult, tokenizer_.escape(text), "", named == calls.end() ? &calls[number] : &*named};
  }

  std::vector<Part> parts_from(size_t first) const {
    const Json tools = variant_["tools"];
    std::vector<Part> parts;
    size_t calling = 0;  // the last message with calls
    for (size_t index = first; index < chat_.messages.size(); ++index) {
      const Message& message = chat_.messages[index];
      if (message.role == "tool") {
        parts.push_back(result_part(message, chat_.messages[calling].calls, index - calling - 1));
      } else if (message.calls.empty()) {
        parts.push_back(text_part(message));
      } else {
        if (tools.is_null()) throw bad_argument("a message has tool calls. Give the tools too.");
        if (!message.content.empty() && !tools["drops_text"].is_true())
          parts.push_back(text_part(message));
        const std::vector<Json> forms = format_["reply"]["calls"].items();
        require(!forms.empty(), "its chat format lacks the form of a call");
        JsonStyle spelling;
        spelling.python_constants = tools["python_constants"].is_true();
        spelling.python_strings = tools["python_strings"].is_true();
        parts.push_back({kCalls, CallForm(forms[0]).written(message.calls, spelling, tokenizer_)});
        calling = index;
      }
    }
    parts.push_back({kEnd});
    return parts;
  }

  std::string joint(const Part& before, const Part& after, bool is_current) const {
    if (before.kind == kAssistant) return filled(variant_["after_assistant"]);
    if (before.kind == kUser && after.kind == kAssistant) return filled(variant_["after_user"]);
    if (before.kind == kUser && after.kind == kEnd) return filled(variant_["prompt"]);
    const Json joints = variant_["tools"][is_current ? "current" : "earlier"];
    const Json stored = joints[std::string{before.kind, after.kind}];
    if (stored.is_null()) throw special_rules_for("this run of calls and results in a");
    // A result's id or name comes before it, or else after it.
    const std::string_view to_results = joints["cr"].text_or("");
    std::string text = filled(stored);
    for (const std::string_view mark : {kIdMark, kNameMark}) {
      const Call* call = (to_results.find(mark) != std::string_view::npos ? after : before).call;
      if (call != nullptr)
        text = replaced(text, mark, tokenizer_.escape(mark == kIdMark ? call->id : call->name));
    }
    return text;
  }

  std::string listed_tools() const {
    const Json listing = variant_["tools"];
    constexpr int32_t kWidestIndent = 16;
    JsonStyle style;
    style.indent = listing["indent"].integer(0, kWidestIndent);
    style.margin = listing["margin"].integer(0, kWidestIndent);
    style.compact = listing["compact"].is_true();
    std::string text;
    for (const Json& tool : chat_.tools) {
      if (!text.empty()) text += listing["between"].text();
      const Json shown = listing["function_only"].is_true() ? function_of(tool) : tool;
      text.append(style.margin, ' ').append(tokenizer_.escape(shown.written(style)));
    }
    return text;
  }

  std::string variable_text() const {
    for (const auto& [name, value] : chat_.variables.members()) {
      if (value.is_text()) return tokenizer_.escape(value.text());
    }
    return "";
  }

  // A stored text with its marks replaced.
  std::string filled(const Json& stored) const {
    std::string text;
    for (std::string_view rest = stored.text(); !rest.empty();) {
      if (remove_start(rest, kDateMark)) {
        const std::string format(rest.substr(0, rest.find(kDateMark)));
        rest.remove_prefix(std::min(format.size() + kDateMark.size(), rest.size()));
        text += today_as(format);
      } else if (remove_start(rest, kToolsMark)) {
        text += listed_tools();
      } else if (remove_start(rest, kValueMark)) {
        text += variable_text();
      } else {
        text += rest.front();
        rest.remove_prefix(1);
      }
    }
    return text;
  }

  const Json& format_;
  Json variant_;
  const Tokenizer& tokenizer_;
  const Chat& chat_;
};

}  // namespace

bool takes_chats(const Json& format) { return !format.is_null() && !format.has("problem"); }

bool takes_tools(const Json& format) { return !variant_for(format, true, {}).is_null(); }

Conversation encode_chat(const Json& format, const Tokenizer& tokenizer, const Chat& chat) {
  if (format.is_null()) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                "the file holds no chat format. Its model has no chat template, or an earlier "
                "release exported it: export it again, or use a plain prompt.");
  }
  if (!takes_chats(format)) throw cannot_chat(std::string(format["problem"].text()));
  const bool has_tools = !chat.tools.empty();
  const Json variant = variant_for(format, has_tools, chat.variables);
  if (!variant.is_null()) {
    Conversation conversation = ChatWriter(format, variant, tokenizer, chat).run();
    if (!has_tools) return conversation;
    for (const Json& form : format["reply"]["calls"].items())
      conversation.call_forms.emplace_back(form);
    require(!conversation.call_forms.empty(), "its chat format lacks the form of a call");
    conversation.end_tag = format["reply"]["end_tag"].text_or("");
    return conversation;
  }
  if (variant_for(format, false, chat.variables).is_null())
    throw unknown_variables(format, chat.variables);
  if (!chat.may_describe_tools) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                "the chat template has no place for tools that this runner can fill. Use a model "
                "that was trained to call them, or set `describe_tools` (`describesTools` in "
                "Swift) to list them in the system prompt.");
  }
  check_order(chat.messages, !chat.messages.empty() && chat.messages[0].role == "system" ? 1 : 0);
  Conversation conversation = encode_chat(format, tokenizer, with_tools_described(chat));
  conversation.call_forms.emplace_back();
  return conversation;
}

}  // namespace ane_llama
