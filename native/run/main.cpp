// ane-llama-run: `ane-llama run` with no Python. It uses the library only through its C header.
#include <ane_llama.h>

#include <csignal>
#include <iostream>
#include <memory>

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

OpenModel open_model(const std::string& path) {
  ane_llama_model* model = nullptr;
  check(ane_llama_open(path.c_str(), &model));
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

void generate(const Options& options, ane_llama_model* model) {
  ane_llama_params params = options.params;
  params.stop = options.stops.data();
  params.stop_count = options.stops.size();
  Screen screen;
  screen.streams = !options.json;
  if (options.chat) {
    std::vector<ane_llama_message> messages;
    if (options.system != nullptr) messages.push_back({"system", options.system});
    messages.push_back({"user", options.prompt.c_str()});
    check(ane_llama_chat(model, messages.data(), messages.size(), &params, on_fragment, &screen));
  } else {
    screen.prompt = options.prompt;
    check(ane_llama_generate(model, options.prompt.c_str(), &params, on_fragment, &screen));
  }
}

int run(const Options& options) {
  ane_llama_install_executorch_hooks();
  const OpenModel model = open_model(options.model);
  warn_of_unused_flags(options, model.get());
  static_cast<void>(std::signal(SIGINT, note_interrupt));
  generate(options, model.get());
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
