// ane-llama-run: `ane-llama run` with no Python. It uses the library only through its C header.
#include <ane_llama.h>
#include <jansson.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <iomanip>
#include <iostream>
#include <memory>
#include <utility>

#include "options.h"

namespace {

volatile std::sig_atomic_t interrupted = 0;

bool show(std::string text) {
  // On a terminal, a model's control characters could move the cursor or set the title.
  const auto is_control = [](unsigned char byte) {
    return (byte < ' ' && byte != '\n' && byte != '\t') || byte == 127;
  };
  if (isatty(STDOUT_FILENO) != 0) std::replace_if(text.begin(), text.end(), is_control, '?');
  return static_cast<bool>(std::cout << text << std::flush);
}

json_t* listed(const int32_t* ids, size_t count) {
  json_t* list = json_array();
  std::for_each(ids, ids + count,
                [list](int32_t id) { json_array_append_new(list, json_integer(id)); });
  return list;
}

void print_json(const ane_llama_result& result) {
  json_t* all = json_pack(
      "{ss so ss% so ss sI sf sf sI sI s[]}", "engine", "executorch", "prompt_token_ids",
      listed(result.prompt_token_ids, result.prompt_token_count), "text", result.text,
      result.text_length, "token_ids", listed(result.token_ids, result.token_count), "stop_reason",
      result.stop_reason, "decode_calls", static_cast<json_int_t>(result.decode_calls),
      "prefill_seconds", result.prefill_seconds, "decode_seconds", result.decode_seconds,
      "reused_tokens", static_cast<json_int_t>(result.reused_tokens), "evicted_tokens",
      static_cast<json_int_t>(result.evicted_tokens), "tool_calls");
  const std::unique_ptr<char, decltype(&std::free)> text(json_dumps(all, JSON_ENSURE_ASCII),
                                                         std::free);
  json_decref(all);
  if (!text) throw std::bad_alloc();
  show(text.get());
}

void report(const ane_llama_result& result) {
  const auto prompt = static_cast<double>(result.prompt_token_count);
  std::cerr << std::fixed << std::setprecision(1)
            << "[executorch] prefill: " << result.prompt_token_count << " tokens, "
            << prompt / result.prefill_seconds << " tokens/s";
  if (result.decode_calls > 0) {
    // The prefill gave the first draw.
    const double decoded = static_cast<double>(result.token_count) -
                           (std::string(result.stop_reason) == "stop_token" ? 0 : 1);
    std::cerr << "; decode: " << result.token_count << " tokens, "
              << decoded / result.decode_seconds << " tokens/s, " << std::setprecision(2)
              << decoded / static_cast<double>(result.decode_calls) << " per call";
  }
  std::cerr << "; stopped by " << result.stop_reason << '\n';
}

void check(ane_llama_status status) {
  if (status != ANE_LLAMA_OK) throw std::runtime_error(ane_llama_error());
}

int run(Options options) {
  ane_llama_install_executorch_hooks();
  ane_llama_model* opened = nullptr;
  check(ane_llama_open(options.model.c_str(), &opened));
  const std::unique_ptr<ane_llama_model, decltype(&ane_llama_close)> model(opened, ane_llama_close);

  // The prompt is shown only once the library has accepted it.
  struct Screen {
    std::string pending;
    bool streams;
  } screen = {options.chat || options.json ? "" : options.prompt, !options.json};
  const ane_llama_callback stream = [](const char* text, size_t length, void* context) {
    auto& [pending, streams] = *static_cast<Screen*>(context);
    return (!streams || show(std::exchange(pending, "").append(text, length))) && interrupted == 0;
  };
  static_cast<void>(std::signal(SIGINT, [](int /*signal*/) { interrupted = 1; }));
  options.params.stop = options.stops.data();
  options.params.stop_count = options.stops.size();
  if (options.chat) {
    std::vector<ane_llama_message> messages = {{"user", options.prompt.c_str()}};
    if (options.system != nullptr) messages.insert(messages.begin(), {"system", options.system});
    check(
        ane_llama_chat(opened, messages.data(), messages.size(), &options.params, stream, &screen));
  } else {
    check(ane_llama_generate(opened, options.prompt.c_str(), &options.params, stream, &screen));
  }
  const ane_llama_result result = ane_llama_last_result(opened);
  if (options.json) print_json(result);
  if (!show("\n"))
    throw std::runtime_error("the output could not be written. Check the disk's free space.");
  if (interrupted != 0) return 128 + SIGINT;
  report(result);
  return 0;
}

}  // namespace

int main(int count, char** words) {
  try {
    Options options = parse_options({words + 1, words + count});
    if (options.help) return show(kUsage) ? 0 : 2;
    return run(std::move(options));
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
  }
}
