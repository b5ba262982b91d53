#include "options.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <functional>
#include <map>
#include <set>
#include <stdexcept>

const char* const kUsage = R"(usage: ane-llama-run -m FILE [options]

  -m, --model FILE          a .pte that `ane-llama export` wrote
  --prompt TEXT             default: 'Once upon a time,'
  --chat                    answer the prompt as a user's message
  --system TEXT             the system prompt, with --chat
  --n_steps N               new tokens at most (default: as many as there is room for)
  --max_seq_length N        limit on prompt plus output; may exceed the cache
  --n_sinks N               first tokens that are never evicted (default: 4)
  --eviction sinks|keydiff  what a full cache drops (default: sinks, the oldest)
  --temperature X           0 is greedy (default: the model's, or 0.6)
  --top_p X                 default: the model's, or 0.9
  --top_k N                 0 is no limit (default: the model's, or 0)
  --min_p X                 leave out tokens under this share of the likeliest
                            (default: the model's, or 0)
  --repetition_penalty X    over 1 weighs against tokens that were seen
                            (default: the model's, or 1)
  --seed N                  default: random
  --stop TEXT               end before this text; may be repeated
  --json_schema FILE        allow only JSON that fits this schema
  --prompt_cache FILE       start from this saved prompt, and save the new one
  --draft_model FILE        a much smaller .pte of the same family, for more tokens per call
  --no_speculation          one token per model call
  --json                    print the result as JSON
)";

namespace {

constexpr std::array kOnlyForSampling = {"--top_p", "--top_k", "--min_p", "--seed"};

// Stores a flag's value, or throws std::invalid_argument with what the value must be.
using Reader = std::function<void(const char*)>;

uint64_t whole_number(std::string_view text, uint64_t least, uint64_t most) {
  uint64_t value = 0;
  const char* text_end = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), text_end, value);
  const bool is_number = error == std::errc() && end == text_end;
  if (is_number && value >= least && value <= most) return value;
  throw std::invalid_argument("a whole number from " + std::to_string(least) + " to " +
                              std::to_string(most));
}

Reader count(int32_t& value, uint64_t least) {
  return [&value, least](const char* text) {
    value = static_cast<int32_t>(whole_number(text, least, INT32_MAX));
  };
}

// The library checks the range.
Reader real(double& value) {
  return [&value](const char* text) {
    char* end = nullptr;
    value = std::strtod(text, &end);
    if (end == text || *end != '\0') throw std::invalid_argument("a number");
    if (value == ANE_LLAMA_MODEL_DEFAULT) throw std::invalid_argument("0 or more");
  };
}

// As in Python, its sign does not count.
Reader seed(uint64_t& value) {
  return [&value](const char* text) {
    const char* digits = *text == '-' ? text + 1 : text;
    value = whole_number(digits, 0, UINT64_MAX);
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
      {"--json_schema", [&](const char* text) { options.json_schema = text; }},
      {"--prompt_cache", [&](const char* text) { options.prompt_cache = text; }},
      {"--draft_model", [&](const char* text) { options.draft_model = text; }},
      {"--stop", [&](const char* text) { options.stops.push_back(text); }},
      {"--seed", seed(params.seed)},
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

// "--n-steps=5" is the flag "--n_steps".
std::string flag_of(const std::string& word) {
  constexpr size_t kDashes = 2;
  std::string flag = word.substr(0, word.find('='));
  if (flag.size() > kDashes) std::replace(flag.begin() + kDashes, flag.end(), '-', '_');
  return flag;
}

// Stores the values, and returns the flags that were given.
std::set<std::string> read_flags(const std::vector<const char*>& words, Options& options) {
  const std::map<std::string, Reader> readers = readers_for(options);
  const std::set<std::string> switches = {"--chat", "--json", "--no_speculation", "--help", "-h"};
  std::set<std::string> given;
  for (size_t index = 0; index < words.size(); ++index) {
    const std::string word = words[index];
    const std::string flag = flag_of(word);
    const bool has_value = flag.size() < word.size();
    given.insert(flag);
    if (switches.count(flag) > 0 && !has_value) continue;
    if (readers.count(flag) == 0) {
      throw std::runtime_error(word + " is not a flag of this runner. --help lists them.");
    }
    const char* value = nullptr;
    if (has_value) {
      value = words[index] + flag.size() + 1;
    } else if (++index < words.size()) {
      value = words[index];
    } else {
      throw std::runtime_error(flag + " needs a value after it.");
    }
    try {
      readers.at(flag)(value);
    } catch (const std::invalid_argument& need) {
      throw std::runtime_error(flag + " must be " + need.what() + ", not '" + value + "'.");
    }
  }
  return given;
}

}  // namespace

Options parse_options(const std::vector<const char*>& words) {
  Options options;
  const std::set<std::string> flags = read_flags(words, options);
  const auto is_given = [&flags](const char* flag) { return flags.count(flag) > 0; };
  options.help = is_given("--help") || is_given("-h");
  options.chat = is_given("--chat");
  options.json = is_given("--json");
  options.params.speculation = !is_given("--no_speculation");
  options.params.use_seed = is_given("--seed");
  for (const char* flag : kOnlyForSampling) {
    if (is_given(flag)) options.sampling_flags.emplace_back(flag);
  }
  if (options.model.empty() && !options.help) throw std::runtime_error("name a .pte with -m.");
  if (options.system != nullptr && !options.chat) {
    throw std::runtime_error("--system needs --chat. Add that, or leave it out.");
  }
  if (options.draft_model != nullptr && !options.params.speculation) {
    throw std::runtime_error("--draft_model has no effect with --no_speculation. Leave it out.");
  }
  return options;
}
