#include "arguments.h"

namespace ane_llama {
namespace {

// Null for a field that is not set.
Json object_argument(const char* text, const std::string& name) {
  if (text == nullptr) return {};
  Json value = Json::parse_argument(text, name);
  if (!value.is_object()) throw bad_argument(name + " must be a JSON object.");
  return value;
}

}  // namespace

ane_llama_params or_default(const ane_llama_params* params) {
  return params == nullptr ? ane_llama_default_params() : *params;
}

OpenOptions open_options_of(const ane_llama_open_options* options) {
  constexpr size_t kLongestOption = 255;  // ExecuTorch would cut a longer one short
  constexpr std::array kComputeUnits = {"cpu_and_ne", "cpu_only", "cpu_and_gpu", "all"};
  OpenOptions found;
  if (options == nullptr) return found;
  const ane_llama_open_options given = read_sized(options, "the options");
  if (given.compute_units != nullptr) {
    found.compute_units = given.compute_units;
    if (std::count(kComputeUnits.begin(), kComputeUnits.end(), found.compute_units) == 0) {
      throw bad_argument("compute_units must be cpu_and_ne, cpu_only, cpu_and_gpu or all.");
    }
  }
  if (given.cache_directory != nullptr) found.cache_directory = given.cache_directory;
  if (found.cache_directory.size() > kLongestOption) {
    throw bad_argument("cache_directory is over 255 bytes long. Choose a shorter path.");
  }
  if (given.draft_model != nullptr) found.draft_model = given.draft_model;
  found.skips_checksum = given.skip_checksum;
  if (given.progress != nullptr) {
    found.progress = [given](double fraction) { return given.progress(fraction, given.context); };
  }
  return found;
}

Chat chat_of(const ane_llama_message* messages, size_t count) {
  Chat chat;
  for (size_t index = 0; messages != nullptr && index < count; ++index) {
    const char* role = not_null(messages[index].role, "a role");
    chat.messages.push_back({role, not_null(messages[index].content, "a message's content")});
  }
  return chat;
}

Request request_of(const ane_llama_request& given) {
  if ((given.prompt == nullptr) == (given.messages == nullptr)) {
    throw bad_argument("a request needs either a prompt or messages.");
  }
  Request request{or_default(given.params)};
  request.schema = object_argument(given.json_schema, "json_schema");
  if (given.tool_choice != nullptr) request.tool_choice = given.tool_choice;
  if (given.save_prompt != nullptr) request.save_prompt = given.save_prompt;
  if (given.prompt != nullptr) {
    if (given.tools != nullptr || given.template_variables != nullptr) {
      throw bad_argument("tools and template_variables need messages, not a prompt.");
    }
    request.prompt = given.prompt;
    return request;
  }
  Chat& chat =
      request.chat.emplace(Chat{parse_messages(Json::parse_argument(given.messages, "messages"))});
  if (given.tools != nullptr) chat.tools = parse_tools(Json::parse_argument(given.tools, "tools"));
  chat.variables = object_argument(given.template_variables, "template_variables");
  chat.may_describe_tools = given.describe_tools;
  return request;
}

}  // namespace ane_llama
