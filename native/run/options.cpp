#include "options.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <set>
#include <stdexcept>

const char* const kUsage = R"(usage: ane-llama-run -m FILE [options]

  -m, --model FILE          a .pte that `ane-llama export` wrote
  --prompt TEXT             default: 'Once upon a time,'
  --chat                    answer the prompt as a user's message
  --system TEXT             the system prompt, with --chat
  --n_steps N               new tokens at most (default: up to max_seq_length)
  --max_seq_length N        limit on prompt plus output; may exceed the cache
  --n_sinks N               first tokens that are never evicted (default: 4)
  --eviction sinks|keydiff  what a full cache drops (default: sinks, the oldest)
  --temperature X           0 is greedy (default: 0.6)
  --top_p X                 default: 0.9
  --top_k N                 default: 0, no limit
  --min_p X                 leave out tokens under this share of the likeliest (default: 0)
  --repetition_penalty X    over 1 weighs against tokens that were seen (default: 1)
  --seed N                  default: random
  --stop TEXT               end before this text; may be repeated
  --no_speculation          one token per model call; the text is the same
  --json                    print the result as JSON
)";

namespace {

uint64_t whole(std::string_view text, uint64_t least, uint64_t most) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() && value >= least && value <= most)
    return value;
  throw std::invalid_argument("a whole number from " + std::to_string(least) + " to " +
                              std::to_string(most));
}

using Reader = std::function<void(const char*)>;

Reader count(int32_t& value, uint64_t least) {
  return [&value, least](const char* text) {
    value = static_cast<int32_t>(whole(text, least, INT32_MAX));
  };
}

Reader real(double& value) {
  return [&value](const char* text) {
    char* end = nullptr;
    value = std::strtod(text, &end);
    if (end == text || *end != '\0') throw std::invalid_argument("a number");
  };
}

Reader eviction(ane_llama_eviction& value) {
  return [&value](std::string_view text) {
    if (text != "sinks" && text != "keydiff") throw std::invalid_argument("sinks or keydiff");
    value = text == "sinks" ? ANE_LLAMA_EVICT_SINKS : ANE_LLAMA_EVICT_KEYDIFF;
  };
}

std::map<std::string, Reader> readers_for(Options& options) {
  ane_llama_params& params = options.params;
  const Reader model = [&](const char* text) { options.model = text; };
  return {
      {"-m", model},
      {"--model", model},
      {"--prompt", [&](const char* text) { options.prompt = text; }},
      {"--system", [&](const char* text) { options.system = text; }},
      {"--stop", [&](const char* text) { options.stops.push_back(text); }},
      // As in Python, a seed's sign does not count.
      {"--seed",
       [&](const char* text) {
         params.seed = whole(*text == '-' ? text + 1 : text, 0, UINT64_MAX);
       }},
      {"--n_steps", count(params.n_steps, 1)},
      {"--max_seq_length", count(params.max_seq_length, 1)},
      {"--n_sinks", count(params.n_sinks, 0)},
      {"--eviction", eviction(params.eviction)},
      {"--top_k", count(params.top_k, 0)},
      {"--temperature", real(params.temperature)},
      {"--top_p", real(params.top_p)},
      {"--min_p", real(params.min_p)},
      {"--repetition_penalty", real(params.repetition_penalty)},
  };
}

}  // namespace

Options parse_options(const std::vector<const char*>& words) {
  Options options;
  const std::map<std::string, Reader> readers = readers_for(options);
  const std::set<std::string> switches = {"--chat", "--json", "--no_speculation", "--help", "-h"};
  std::set<std::string> given;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const std::string typed = *word;
    std::string flag = typed.substr(0, typed.find('='));
    const bool joined = flag.size() < typed.size();
    if (flag.size() > 2) std::replace(flag.begin() + 2, flag.end(), '-', '_');
    given.insert(flag);
    if (switches.count(flag) > 0 && !joined) continue;
    if (readers.count(flag) == 0)
      throw std::runtime_error(typed + " is not a flag of this runner. --help lists them.");
    if (!joined && word + 1 == words.end())
      throw std::runtime_error(flag + " needs a value after it.");
    const char* value = joined ? *word + flag.size() + 1 : *++word;
    try {
      readers.at(flag)(value);
    } catch (const std::invalid_argument& need) {
      throw std::runtime_error(flag + " must be " + need.what() + ", not '" + value + "'.");
    }
  }
  options.help = given.count("--help") + given.count("-h") > 0;
  options.chat = given.count("--chat") > 0;
  options.json = given.count("--json") > 0;
  options.params.speculation = given.count("--no_speculation") == 0;
  options.params.use_seed = given.count("--seed") > 0;
  if (options.model.empty() && !options.help) throw std::runtime_error("name a .pte with -m.");
  if (options.system != nullptr && !options.chat)
    throw std::runtime_error("--system needs --chat. Add that, or leave it out.");
  for (const char* flag : {"--top_p", "--top_k", "--min_p", "--seed"}) {
    if (options.params.temperature != 0 || given.count(flag) == 0) continue;
    std::cerr << "warning: temperature 0 is greedy, so " << flag << " has no effect.\n";
  }
  return options;
}
