// Damages a .pte, a saved prompt and a request at random, and runs each under the sanitizers:
// fuzz FILE SEED COUNT SCRATCH_FILE
//
// A checksum would stop nearly all damage at the door, so most rounds damage a part after it has
// been checked.
#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>
#include <random>
#include <sstream>

#include "arguments.h"
#include "file/crc32.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): the sanitizer's own, which GCC ships no header for
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                                         void (*)(const volatile void*));

namespace fuzz {

std::mt19937_64 numbers;
size_t allocations = 0;

constexpr int32_t kFirstPredicted = 200;

size_t below(size_t limit) { return numbers() % std::max<size_t>(limit, 1); }

// Each row predicts a few ids, so that draft tokens are accepted and stop tokens are rare.
class PatternEngine : public ane_llama::Engine {
 public:
  explicit PatternEngine(const ane_llama::Signature& signature) : signature_(signature) {
    for (const ane_llama::Method& method : signature.program_methods()) {
      for (const ane_llama::TensorSpec& output : method.outputs) {
        outputs_[method.name].push_back(buffers_.emplace_back(output.bytes()).data());
      }
    }
  }
  const ane_llama::Tensors& run(const ane_llama::Method& method,
                                const ane_llama::Tensors& inputs) override {
    for (size_t index = 0; index < inputs.size(); ++index) {
      // So that the sanitizers see an input that is missing or too short.
      checksum_ =
          checksum_ + static_cast<const char*>(inputs[index])[method.inputs[index].bytes() - 1];
      if (method.inputs[index].role == ane_llama::Role::kTokens)
        predict(inputs[index], method.inputs[index].shape[1]);
    }
    return outputs_[method.name];
  }

 private:
  void predict(const void* tokens, size_t rows) {
    const size_t place = signature_.logit_parts[0];
    const ane_llama::TensorSpec& part = signature_.head().outputs[place];
    ane_llama::typed(part.half(), outputs_[signature_.head().name][place], [&](auto* logits) {
      for (size_t row = 0; row < std::min(rows, signature_.seq_length); ++row) {
        const size_t token = static_cast<const int32_t*>(tokens)[row];
        for (size_t id = 0; id < 8; ++id) {
          logits[row * part.shape.back() + kFirstPredicted + id] =
              static_cast<float>(20 + (token + id * 3) % 8);
        }
      }
    });
  }

  const ane_llama::Signature& signature_;
  std::vector<ane_llama::Buffer> buffers_;
  std::map<std::string, ane_llama::Tensors> outputs_;
  volatile size_t checksum_ = 0;
};

// The real engine checks the same against its network.
bool same_tensors(const ane_llama::Method& ours, const ane_llama::Method& real) {
  const auto same = [](const ane_llama::TensorSpecs& a, const ane_llama::TensorSpecs& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const auto& x, const auto& y) {
      return x.shape == y.shape && x.per_row == y.per_row && x.dtype == y.dtype;
    });
  };
  return same(ours.inputs, real.inputs) && same(ours.outputs, real.outputs);
}

// Puts another JSON value in the place of the first one after `place`.
void replace_value(std::string& bytes, size_t place) {
  constexpr std::array kValues = {"-1",   "0",  "1",  "2147483647", "1e99", "0.5",
                                  "null", "[]", "{}", "\"\"",       "true", "999999"};
  const size_t start = bytes.find_first_of("0123456789tfn\"", bytes.find_first_of(":,", place));
  if (start == std::string::npos) return;
  const size_t end = bytes.find_first_of(",]}\n", start);
  bytes.replace(start, end - start, kValues[below(kValues.size())]);
}

// In up to three places, within the first `span` bytes.
void damage(std::string& bytes, size_t span = SIZE_MAX) {
  constexpr size_t kSettingsSpan = 4000;  // settings stand before a file's long lists
  constexpr size_t kWordBytes = 4;
  for (size_t times = 1 + below(3); times > 0 && !bytes.empty(); --times) {
    const size_t reach = below(2) == 0 ? span : kSettingsSpan;
    const size_t place = below(std::min(reach, bytes.size()));
    const size_t kind = below(8);
    if (kind < 3) {
      replace_value(bytes, place);
    } else if (kind == 3) {
      bytes.resize(below(bytes.size()));
    } else if (kind == 4) {
      bytes.replace(place, kWordBytes, kWordBytes, below(2) == 0 ? '\xff' : '\0');
    } else {
      bytes[place] = static_cast<char>(bytes[place] ^ 1 << below(8));
    }
  }
}

std::string read_whole(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

// The JSON, whose size stands at `size_place`, or else the arrays after it. Those stay in place.
void damage_tables(std::string& bytes, size_t size_place) {
  constexpr size_t kAlignment = 64;
  const size_t start = size_place + sizeof(uint64_t);
  auto size = ane_llama::number_at<uint64_t>(bytes, size_place);
  std::string index = bytes.substr(start, size);
  std::string arrays = bytes.substr(start + size);
  if (below(2) == 0) {
    damage(index);
  } else {
    for (size_t times = 1 + below(40); times > 0 && !arrays.empty(); --times) {
      arrays[below(arrays.size())] = static_cast<char>(numbers());
    }
  }
  index.append((size - index.size()) % kAlignment, ' ');
  size = index.size();
  std::memcpy(&bytes[size_place], &size, sizeof(size));
  bytes.replace(start, std::string::npos, index + arrays);
}

enum Part : uint8_t {
  kSignature,
  kProgram,
  kChat,
  kDrafter,
  kDigest,
  kSavedPrompt,
  kRequest,
  kParts
};

// `whole` is the bytes of the file that has the contents.
ane_llama::Contents with_damage(ane_llama::Contents contents, Part part, const std::string& whole,
                                const std::string& scratch) {
  constexpr size_t kTablesSizePlace = 8;
  if (part == kSignature) {
    // The last byte of its length stands before it, and is zero.
    const size_t start = whole.rfind('\0', whole.find("\"format_version\"")) + 1;
    std::string text = whole.c_str() + start;
    damage(text);
    const ane_llama::Bytes rows = contents.signature.table.rows;
    contents.signature = ane_llama::Signature::parse(ane_llama::Json::parse(text));
    ane_llama::require(rows.size == 0, "the table is mapped by the real reader");
  } else if (part == kProgram) {
    std::string bytes = whole;
    damage(bytes, below(2) == 0 ? whole.find("ANETABLE") : SIZE_MAX);
    std::ofstream(scratch, std::ios::binary) << bytes;
    ane_llama::OpenOptions options;
    options.skips_checksum = below(2) == 0;
    return ane_llama::read_contents(scratch, options);
  } else if (part == kChat) {
    damage(contents.chat);
  } else if (part == kDrafter || part == kDigest) {
    ane_llama::Bytes& stored = part == kDrafter ? contents.drafter : contents.digest;
    std::string bytes(stored.view());
    damage_tables(bytes, kTablesSizePlace);
    stored = ane_llama::Bytes::of(bytes);
  }
  return contents;
}

void write_damaged_prompt(std::string bytes, const std::string& path) {
  constexpr size_t kChecksumPlace = 20;
  constexpr size_t kSizePlace = 24;
  damage_tables(bytes, kSizePlace);
  const uint32_t checksum = ane_llama::crc32_of(bytes.substr(kSizePlace));
  std::memcpy(&bytes[kChecksumPlace], &checksum, sizeof(checksum));
  std::ofstream(path, std::ios::binary) << bytes;
}

// A chat with a tool, or else a prompt with a schema.
ane_llama::Request some_request(const ane_llama_params& params, bool is_chat, bool is_damaged) {
  std::string schema =
      R"({"type": "object", "required": ["a"], "properties": {"a": {"type": "integer", "minimum": 3},)"
      R"( "b": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}, "c": {"enum": ["x", 1]}}})";
  std::string messages =
      R"([{"role": "user", "content": " b"}, {"role": "assistant", "tool_calls": [{"function":)"
      R"( {"name": "f", "arguments": {"a": 3}}}]}, {"role": "tool", "content": "c"}])";
  if (is_damaged) damage(is_chat && below(2) == 0 ? messages : schema);
  const std::string tools = R"([{"name": "f", "parameters": )" + schema + "}]";
  ane_llama_request request = {};
  request.params = &params;
  if (is_chat) {
    request.messages = messages.c_str();
    request.tools = tools.c_str();
    request.tool_choice = "required";
    request.describe_tools = true;
  } else {
    request.prompt = "a";
    request.json_schema = schema.c_str();
  }
  return ane_llama::request_of(request);
}

int main(const std::string& path, size_t count, const std::string& scratch) {
  const std::string whole = read_whole(path);
  ane_llama::Contents sound = ane_llama::read_contents(path);
  // So that every rule of sampling and both kinds of stop text run.
  ane_llama::GenerationDefaults& generation = sound.signature.generation;
  generation.sequence_biases = {{{kFirstPredicted, kFirstPredicted + 1}, kFirstPredicted, 1}};
  generation.suppress_ids = {0, INT32_MAX};
  generation.stop_texts = {"never written", "<s><|im_start|>"};
  const auto undamaged = [&sound](const std::string& /*path*/) { return sound; };
  Part part = kSignature;
  const auto damaged = [&](const std::string& /*path*/) {
    return with_damage(sound, part, whole, scratch);
  };
  const auto open_engine = [&sound](const std::string& /*path*/,
                                    const ane_llama::Signature& signature) {
    ane_llama::require(same_tensors(signature.body(), sound.signature.body()), "shapes");
    ane_llama::require(same_tensors(signature.head(), sound.signature.head()), "shapes");
    return std::make_unique<PatternEngine>(signature);
  };

  ane_llama_params params = ane_llama_default_params();
  params.use_seed = true;
  params.n_steps = params.max_seq_length = 1500;  // through several moves of the sinks
  size_t calls = 0;
  size_t before = 0;
  size_t in_steps = 0;
  size_t refused = 0;
  for (const ane_llama_eviction eviction : {ANE_LLAMA_EVICT_KEYDIFF, ANE_LLAMA_EVICT_SINKS}) {
    params.eviction = eviction;
    calls = 0;
    ane_llama::Model(path, undamaged, open_engine)
        .respond({params, "a"}, [&](const ane_llama::Fragment& /*fragment*/) {
          if (++calls > 2) in_steps += allocations - before;
          before = allocations;
          return true;
        });
  }

  const auto go_on = [](const ane_llama::Fragment& /*fragment*/) { return true; };
  const std::string text = "Once upon  a time, 12 \xF0\x9F\xA6\x99 e\xCC\x81<s><|im_end|>\n";
  std::string long_text;  // which fills the cache, so that a saved prompt has evicted rows
  const std::string prompt_path = scratch + ".prompt";
  ane_llama::Model first(path, undamaged, open_engine);
  while (first.tokenize(long_text, false).size() < sound.signature.cache_size) long_text += text;
  params.n_steps = 12;
  first.respond({params, long_text}, go_on);
  first.save_state(prompt_path);
  const std::string saved = read_whole(prompt_path);

  for (size_t round = 0; round < count; ++round) {
    try {
      part = static_cast<Part>(below(kParts));
      ane_llama::Model model(path, damaged, open_engine);
      if (part == kSavedPrompt) {
        write_damaged_prompt(saved, prompt_path);
        model.load_state(prompt_path);
      }
      model.respond({params, part == kSavedPrompt ? long_text : text}, go_on);
      model.respond(some_request(params, false, part == kRequest), go_on);
      if (!sound.chat.empty()) {
        const ane_llama::Chat chat{
            {{"system", "a"}, {"user", " b"}, {"assistant", ""}, {"user", "c"}}};
        model.respond({params, "", chat}, go_on);
        if (part == kChat || part == kRequest)
          model.respond(some_request(params, true, part == kRequest), go_on);
      }
    } catch (const ane_llama::Error&) {  // any other exception ends the run
      ++refused;
    }
  }
  std::cout << calls << " steps " << in_steps << " allocations " << refused << " refused\n";
  return 0;
}

}  // namespace fuzz

std::unique_ptr<ane_llama::Engine> ane_llama::open_executorch(const std::string& /*path*/,
                                                              const Signature& /*signature*/,
                                                              const OpenOptions& /*options*/) {
  return nullptr;
}

// NOLINTNEXTLINE(bugprone-exception-escape): that is how a run fails
int main(int count, char** words) {
  if (count != 5) return 2;
  __sanitizer_install_malloc_and_free_hooks(
      [](const volatile void* /*memory*/, size_t /*size*/) { ++fuzz::allocations; },
      [](const volatile void* /*memory*/) {});
  fuzz::numbers.seed(std::stoul(words[2]));
  return fuzz::main(words[1], std::stoul(words[3]), words[4]);
}
