#include "output.h"

#include <jansson.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <memory>

namespace {

constexpr const char* kEngine = "executorch";

bool is_control(unsigned char byte) {
  constexpr unsigned char kDelete = 0x7F;
  return (byte < ' ' && byte != '\n' && byte != '\t') || byte == kDelete;
}

json_t* json_count(size_t count) { return json_integer(static_cast<json_int_t>(count)); }

json_t* json_ids(const int32_t* ids, size_t count) {
  json_t* list = json_array();
  for (size_t index = 0; index < count; ++index) {
    json_array_append_new(list, json_integer(ids[index]));
  }
  return list;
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
  const std::unique_ptr<json_t, decltype(&json_decref)> object(json_object(), json_decref);
  const auto add = [&object](const char* key, json_t* value) {
    if (json_object_set_new(object.get(), key, value) != 0) throw std::bad_alloc();
  };
  add("engine", json_string(kEngine));
  add("prompt_token_ids", json_ids(result.prompt_token_ids, result.prompt_token_count));
  add("text", json_stringn(result.text, result.text_length));
  add("token_ids", json_ids(result.token_ids, result.token_count));
  add("stop_reason", json_string(result.stop_reason));
  add("decode_calls", json_count(result.decode_calls));
  add("prefill_seconds", json_real(result.prefill_seconds));
  add("decode_seconds", json_real(result.decode_seconds));
  add("reused_tokens", json_count(result.reused_tokens));
  add("evicted_tokens", json_count(ane_llama_last_evicted_tokens(model)));
  add("tool_calls", json_array());
  add("reasoning", json_string(""));
  add("logprobs", json_null());

  char* written = json_dumps(object.get(), JSON_ENSURE_ASCII);
  const std::unique_ptr<char, decltype(&std::free)> text(written, std::free);
  if (!text) throw std::bad_alloc();
  show(text.get());
}

void report(const Options& options, const ane_llama_model* model) {
  const ane_llama_result result = ane_llama_last_result(model);
  const size_t cache_size = ane_llama_cache_size(model);
  if (!options.chat && result.prompt_token_count > cache_size) {
    std::cerr << "warning: the prompt has " << result.prompt_token_count
              << " tokens and the cache holds " << cache_size
              << ", so part of it is evicted before the first new token.\n";
  }
  print_counts(result, ane_llama_last_evicted_tokens(model));
  if (options.chat && options.params.n_steps == 0 && stopped_by(result, "n_steps")) {
    std::cerr << "The reply was cut after " << result.token_count
              << " tokens: more would push its question out of the cache. Export with a larger "
                 "--cache_size, or let it go on with --n_steps.\n";
  }
}
