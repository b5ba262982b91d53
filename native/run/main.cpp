// ane-llama-run: `ane-llama run` with no Python. It uses the library only through its C header.
#include <ane_llama.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <sstream>

#include "options.h"
#include "output.h"

namespace {

constexpr int kBadInput = 2;
constexpr int kInterrupted = 128 + SIGINT;

using OpenModel = std::unique_ptr<ane_llama_model, decltype(&ane_llama_close)>;

volatile std::sig_atomic_t interrupted = 0;

void note_interrupt(int /*signal*/) { interrupted = 1; }

void check(ane_llama_status status) {
  if (status != ANE_LLAMA_OK) throw std::runtime_error(ane_llama_error());
}

OpenModel open_model(const Options& options) {
  ane_llama_open_options given = {};
  given.size = sizeof(given);
  given.draft_model = options.draft_model;
  ane_llama_model* model = nullptr;
  check(ane_llama_open_with(options.model.c_str(), &given, &model));
  return {model, ane_llama_close};
}

struct Screen {
  bool streams = true;
  std::string prompt;  // shown with the first fragment, once the library has accepted it
};

bool on_fragment(const char* text, size_t length, void* context) {
  Screen& screen = *static_cast<Screen*>(context);
  if (screen.streams) {
    const std::string fragment = screen.prompt + std::string(text, length);
    screen.prompt.clear();
    if (!show(fragment)) return false;
  }
  return interrupted == 0;
}

// It goes to stderr, so that stdout has only the answer.
bool on_reasoning(const char* text, size_t length, void* context) {
  if (static_cast<Screen*>(context)->streams) show_reasoning({text, length});
  return interrupted == 0;
}

std::string read_file(const std::string& path) {
  std::ostringstream text;
  if (text << std::ifstream(path, std::ios::binary).rdbuf()) return text.str();
  throw std::runtime_error("cannot read " + path + ", or it is empty. Give a file with a schema.");
}

void load_prompt_cache(const Options& options, ane_llama_model* model) {
  if (options.prompt_cache == nullptr || !std::filesystem::exists(options.prompt_cache)) return;
  const ane_llama_status status = ane_llama_load_state(model, options.prompt_cache);
  if (status != ANE_LLAMA_STALE_PROMPT) return check(status);
  std::cerr << "The saved prompt " << options.prompt_cache
            << " is damaged or another model's, so it is made again.\n";
}

std::string messages_of(const Options& options) {
  const auto message = [](const std::string& role, const std::string& content) {
    return R"({"role": ")" + role + R"(", "content": )" + json_text(content) + "}";
  };
  const std::string system =
      options.system != nullptr ? message("system", options.system) + ", " : "";
  return "[" + system + message("user", options.prompt) + "]";
}

void generate(const Options& options, const std::string& schema, ane_llama_model* model) {
  ane_llama_params params = options.params;
  params.stop = options.stops.data();
  params.stop_count = options.stops.size();
  Screen screen;
  screen.streams = !options.json;
  const std::string messages = messages_of(options);
  ane_llama_request request = {};
  request.size = sizeof(request);
  if (options.chat) {
    request.messages = messages.c_str();
  } else {
    request.prompt = options.prompt.c_str();
    screen.prompt = options.prompt;
  }
  request.params = &params;
  request.json_schema = schema.empty() ? nullptr : schema.c_str();
  request.save_prompt = options.prompt_cache;
  request.on_text = on_fragment;
  request.on_reasoning = on_reasoning;
  request.context = &screen;
  check(ane_llama_respond(model, &request));
}

int run(const Options& options) {
  const std::string schema = options.json_schema != nullptr ? read_file(options.json_schema) : "";
  ane_llama_install_executorch_hooks();
  const OpenModel model = open_model(options);
  warn_of_unused_flags(options, model.get());
  static_cast<void>(std::signal(SIGINT, note_interrupt));
  load_prompt_cache(options, model.get());
  generate(options, schema, model.get());
  if (options.json) print_json(model.get());
  if (!show("\n")) {
    throw std::runtime_error("the output could not be written. Check the disk's free space.");
  }
  if (interrupted != 0) return kInterrupted;
  report(options, model.get());
  return 0;
}

}  // namespace

int main(int count, char** words) {
  try {
    const Options options = parse_options({words + 1, words + count});
    if (options.help) return show(kUsage) ? 0 : kBadInput;
    return run(options);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return kBadInput;
  }
}
