// Damages a .pte at random, and reads and runs each copy under the sanitizers: fuzz FILE SEED COUNT
// SCRATCH_FILE
//
// A checksum would stop nearly all damage at the door, so most rounds damage a part after it has
// been checked.
#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>
#include <random>
#include <sstream>

#include "model.h"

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
    for (const ane_llama::Method& method : signature.methods) {
      for (const ane_llama::TensorSpec& output : method.outputs) {
        outputs_[&method].push_back(buffers_.emplace_back(output.bytes()).data());
      }
    }
  }
  const ane_llama::Tensors& run(const ane_llama::Method& method,
                                const ane_llama::Tensors& inputs) override {
    for (size_t index = 0; index < inputs.size(); ++index) {
      // So that the sanitizers see an input that is missing or too short.
      checksum_ =
          checksum_ + static_cast<const char*>(inputs[index])[method.inputs[index].bytes() - 1];
      if (method.inputs[index].role == ane_llama::Role::kTokens) predict(inputs[index]);
    }
    return outputs_[&method];
  }

 private:
  void predict(const void* tokens) {
    const size_t place = signature_.logit_parts[0];
    const ane_llama::TensorSpec& part = signature_.head().outputs[place];
    ane_llama::typed(part.half(), outputs_[&signature_.head()][place], [&](auto* logits) {
      for (size_t row = 0; row < signature_.seq_length; ++row) {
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
  std::map<const ane_llama::Method*, ane_llama::Tensors> outputs_;
  volatile size_t checksum_ = 0;
};

// The real engine checks the same against its network.
bool same_tensors(const ane_llama::Method& ours, const ane_llama::Method& real) {
  const auto same = [](const ane_llama::TensorSpecs& a, const ane_llama::TensorSpecs& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const auto& x, const auto& y) {
      return x.shape == y.shape && x.dtype == y.dtype;
    });
  };
  return same(ours.inputs, real.inputs) && same(ours.outputs, real.outputs);
}

// Puts another JSON value in the place of the first one after `place`.
void replace_value(std::string& bytes, size_t place) {
  constexpr std::array kValues = {"-1",   "0",  "1",  "2147483647", "1e99", "0.5",
                                  "null", "[]", "{}", "\"\"",       "true", "999999"};
  const size_t start = bytes.find_first_of("0123456789tfn\"", bytes.find(':', place));
  if (start == std::string::npos) return;
  const size_t end = bytes.find_first_of(",]}\n", start);
  bytes.replace(start, end - start, kValues[below(kValues.size())]);
}

// In up to three places, within the first `span` bytes.
void damage(std::string& bytes, size_t span = SIZE_MAX) {
  constexpr size_t kSettingsSpan = 2000;  // settings stand before a file's long lists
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

void damage_one(ane_llama::Files& files) {
  if (files.empty()) return;
  const auto index = static_cast<ptrdiff_t>(below(files.size()));
  damage(std::next(files.begin(), index)->second);
}

// `whole` is the bytes of the file that has the contents.
ane_llama::Contents with_damage(ane_llama::Contents contents, const std::string& whole,
                                const std::string& scratch) {
  enum Part : uint8_t { kSignature, kZip, kProgram, kAnywhere, kChat, kDrafter };
  constexpr size_t kChoices = 8;  // the others are the tokenizer
  const size_t part = below(kChoices);
  const size_t first_zip = whole.find("PK\3\4");
  if (part == kSignature) {
    // The last byte of its length stands before it, and is zero.
    const size_t start = whole.rfind('\0', whole.find("\"format_version\"")) + 1;
    std::string text = whole.c_str() + start;
    damage(text);
    contents.signature = ane_llama::Signature::parse(text);
  } else if (part == kZip) {
    std::string zip = whole.substr(first_zip);
    damage(zip);
    ane_llama::unzip(zip);
  } else if (part == kProgram || part == kAnywhere) {
    std::string bytes = whole;
    damage(bytes, part == kProgram ? first_zip : SIZE_MAX);
    std::ofstream(scratch, std::ios::binary) << bytes;
    return ane_llama::read_contents(scratch);
  } else if (part == kChat) {
    damage(contents.chat);
  } else {
    damage_one(part == kDrafter ? contents.drafter : contents.tokenizer);
  }
  return contents;
}

int main(const std::string& path, size_t count, const std::string& scratch) {
  const std::string whole =
      (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
  ane_llama::Contents sound = ane_llama::read_contents(path);
  // So that every rule of sampling and both kinds of stop text run.
  ane_llama::GenerationDefaults& generation = sound.signature.generation;
  generation.sequence_biases = {{{kFirstPredicted, kFirstPredicted + 1}, kFirstPredicted, 1}};
  generation.suppress_ids = {0, INT32_MAX};
  generation.stop_texts = {"never written", "<s><|im_start|>"};
  const auto undamaged = [&sound](const std::string& /*path*/) { return sound; };
  const auto damaged = [&](const std::string& /*path*/) {
    return with_damage(sound, whole, scratch);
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
        .generate("a", params, [&](const std::string& /*text*/) {
          if (++calls > 2) in_steps += allocations - before;
          before = allocations;
          return true;
        });
  }

  params.n_steps = 6;
  for (size_t round = 0; round < count; ++round) {
    try {
      ane_llama::Model model(path, damaged, open_engine);
      const auto go_on = [](const std::string& /*text*/) { return true; };
      model.generate("Once upon  a time, 12 \xF0\x9F\xA6\x99<s><|im_end|>\n", params, go_on);
      if (!sound.chat.empty()) {
        model.chat({{"system", "a"}, {"user", " b"}, {"assistant", ""}, {"user", "c"}}, params,
                   go_on);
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
                                                              const Signature& /*signature*/) {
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
