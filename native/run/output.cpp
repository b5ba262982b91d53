#include "output.h"

#include <unistd.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <sstream>

namespace {

constexpr const char* kEngine = "executorch";

bool is_control(unsigned char byte) {
  constexpr unsigned char kDelete = 0x7F;
  return (byte < ' ' && byte != '\n' && byte != '\t') || byte == kDelete;
}

std::string json_ids(const int32_t* ids, size_t count) {
  std::string list = "[";
  for (size_t index = 0; index < count; ++index) {
    list += (index == 0 ? "" : ", ") + std::to_string(ids[index]);
  }
  return list + "]";
}

ane_llama_reply last_reply(const ane_llama_model* model) {
  ane_llama_reply reply = {};
  reply.size = sizeof(reply);
  if (ane_llama_last_reply(model, &reply) != ANE_LLAMA_OK)
    throw std::runtime_error(ane_llama_error());
  return reply;
}

bool stopped_by(const ane_llama_result& result, std::string_view reason) {
  return result.stop_reason == reason;
}

void print_counts(const ane_llama_result& result, size_t evicted_tokens) {
  const size_t fed = result.prompt_token_count - result.reused_tokens;
  std::cerr << std::fixed << std::setprecision(1) << '[' << kEngine << "] prefill: " << fed
            << " tokens, " << static_cast<double>(fed) / result.prefill_seconds << " tokens/s";
  if (result.decode_calls > 0) {
    // The prefill gave the first token. A stop token was decoded too, and is not among the new.
    auto decoded = static_cast<double>(result.token_count);
    if (!stopped_by(result, "stop_token")) decoded -= 1;
    const double per_second = decoded / result.decode_seconds;
    const double per_call = decoded / static_cast<double>(result.decode_calls);
    std::cerr << "; decode: " << result.token_count << " tokens, " << per_second << " tokens/s, "
              << std::setprecision(2) << per_call << " per call";
  }
  if (evicted_tokens > 0) std::cerr << "; evicted: " << evicted_tokens << " tokens";
  std::cerr << "; stopped by " << result.stop_reason << '\n';
}

}  // namespace

bool show(std::string text) {
  // On a terminal, a model's control characters could move the cursor or set the title.
  if (isatty(STDOUT_FILENO) != 0) std::replace_if(text.begin(), text.end(), is_control, '?');
  std::cout << text << std::flush;
  return !std::cout.fail();
}

void show_reasoning(std::string text) {
  std::replace_if(text.begin(), text.end(), is_control, '?');
  std::cerr << text;
}

std::string json_text(std::string_view text) {
  std::ostringstream quoted;
  quoted << '"' << std::hex << std::setfill('0');
  for (const unsigned char byte : text) {
    if (byte < ' ' || is_control(byte)) {
      quoted << "\\u" << std::setw(4) << static_cast<int>(byte);
    } else {
      quoted << (byte == '"' || byte == '\\' ? "\\" : "") << byte;
    }
  }
  return quoted.str() + '"';
}

void warn_of_unused_flags(const Options& options, const ane_llama_model* model) {
  if (options.sampling_flags.empty()) return;
  std::string names;
  for (const std::string& flag : options.sampling_flags) {
    if (!names.empty()) names += " or ";
    names += flag;
  }
  const double temperature = options.params.temperature;
  const bool model_is_greedy = ane_llama_model_params(model).temperature == 0;
  if (temperature == 0) {
    std::cerr << "warning: temperature 0 is greedy, so " << names << " has no effect.\n";
  } else if (temperature == ANE_LLAMA_MODEL_DEFAULT && model_is_greedy) {
    std::cerr << "warning: this model is greedy unless --temperature is given: " << names
              << " has no effect.\n";
  }
}

void print_json(const ane_llama_model* model) {
  const ane_llama_result result = ane_llama_last_result(model);
  const ane_llama_reply reply = last_reply(model);
  std::ostringstream object;
  const auto add = [&object](const char* key, const auto& value) {
    object << (object.tellp() == 0 ? "{" : ", ") << json_text(key) << ": " << value;
  };
  add("engine", json_text(kEngine));
  add("prompt_token_ids", json_ids(result.prompt_token_ids, result.prompt_token_count));
  add("text", json_text({result.text, result.text_length}));
  add("token_ids", json_ids(result.token_ids, result.token_count));
  add("stop_reason", json_text(result.stop_reason));
  add("prefill_calls", reply.prefill_calls);
  add("decode_calls", result.decode_calls);
  add("bytes_read", reply.bytes_read);
  add("prefill_seconds", result.prefill_seconds);
  add("decode_seconds", result.decode_seconds);
  add("reused_tokens", result.reused_tokens);
  add("evicted_tokens", ane_llama_last_evicted_tokens(model));
  add("tool_calls", reply.tool_calls);
  add("reasoning", json_text({reply.reasoning, reply.reasoning_length}));
  add("logprobs", "null");
  show(object.str() + "}");
}

void report(const Options& options, const ane_llama_model* model) {
  const ane_llama_result result = ane_llama_last_result(model);
  const size_t cache_size = ane_llama_cache_size(model);
  if (!options.chat && result.prompt_token_count > cache_size) {
    std::cerr << "warning: the prompt has " << result.prompt_token_count
              << " tokens and the cache holds " << cache_size
              << ", so part of it is evicted before the first new token.\n";
  }
  const std::string warning = last_reply(model).warning;
  if (!warning.empty()) std::cerr << "warning: " << warning << '\n';
  print_counts(result, ane_llama_last_evicted_tokens(model));
  if (options.chat && options.params.n_steps == 0 && stopped_by(result, "n_steps")) {
    std::cerr << "The reply was cut after " << result.token_count
              << " tokens: more would push its question out of the cache. Export with a larger "
                 "--cache_size, or let it go on with --n_steps.\n";
  }
}
