// The library for Python's ctypes: its C header over an engine that Python supplies, and a few of
// its parts alone.
#include <algorithm>
#include <chrono>

#include "file/json.h"
#include "model.h"
#include "text/reply.h"

namespace {

using ane_llama::Ids;
using ane_llama::Tensors;

using Call = void (*)(void* const* inputs, void** outputs);
Call next_engine = nullptr;

class LentEngine : public ane_llama::Engine {
 public:
  explicit LentEngine(const ane_llama::Signature& signature)
      : outputs_(signature.output_shapes().size()) {}
  const Tensors& run(const Tensors& inputs) override {
    call_(inputs.data(), outputs_.data());
    return outputs_;
  }

 private:
  Call call_ = next_engine;
  Tensors outputs_;
};

Ids ids_of(const ane_llama::Json& list) {
  Ids ids;
  for (const ane_llama::Json& id : list.items()) ids.push_back(id.integer(-1, INT32_MAX));
  return ids;
}

// Results are lines of numbers, or a message after "!".
template <class Numbers>
std::string line(const Numbers& numbers) {
  std::string text;
  for (const auto number : numbers) text += std::to_string(static_cast<int64_t>(number)) + " ";
  return text + "\n";
}

template <class Work>
const char* answer(Work work) {
  static std::string text;
  try {
    text = work();
  } catch (const std::exception& error) {
    text = std::string("!") + error.what();
  }
  return text.c_str();
}

std::optional<ane_llama::Tokenizer> tokenizer;

}  // namespace

std::unique_ptr<ane_llama::Engine> ane_llama::open_executorch(const std::string& /*path*/,
                                                              const Signature& signature) {
  return std::make_unique<LentEngine>(signature);
}

extern "C" {

ANE_LLAMA_API void probe_lend_engine(Call call) { next_engine = call; }

ANE_LLAMA_API const char* probe_tokenizer(const char* zip, size_t size) {
  return answer(
      [=] { return line(tokenizer.emplace(ane_llama::unzip({zip, size}), INT32_MAX).stop_ids); });
}

ANE_LLAMA_API const char* probe_encode(const char* text, size_t size) {
  return answer([=] { return line(tokenizer->encode_prompt({text, size})); });
}

// The text of the ids after the first `prompt`.
ANE_LLAMA_API const char* probe_decode(const char* list, size_t prompt) {
  return answer([=] {
    const Ids ids = ids_of(ane_llama::Json::parse(list));
    const auto first = ids.begin() + static_cast<ptrdiff_t>(prompt);
    ane_llama::Reply reply(*tokenizer, {ids.begin(), first}, {}, 0);
    std::for_each(first, ids.end(), [&reply](int32_t id) { reply.push(id); });
    reply.finish();
    return line(std::vector<uint8_t>(reply.text.begin(), reply.text.end()));
  });
}

ANE_LLAMA_API const char* probe_chat(const char* format, const char* conversation) {
  return answer([=] {
    const ane_llama::Json list = ane_llama::Json::parse(conversation);
    std::vector<ane_llama::Message> messages;
    for (const ane_llama::Json& turn : list.items())
      messages.push_back({turn["role"].text(), turn["content"].text()});
    const auto [ids, pinned] = ane_llama::encode_chat(format, *tokenizer, messages);
    return line(ids) + line(std::array{pinned});
  });
}

// For each step of a trace in fp32: room and shift, the tokens, the positions, the mask, and the
// slots.
ANE_LLAMA_API const char* probe_trace(const char* signature_json, const char* trace_json) {
  return answer([=] {
    const auto signature = ane_llama::Signature::parse(signature_json);
    const auto trace = ane_llama::Json::parse(trace_json);
    const size_t rows = signature.seq_length;
    std::vector<float> zeros(rows * signature.head_dim);
    ane_llama::InputManager manager(signature);
    manager.reuse({0}, trace["n_sinks"].integer(0, INT32_MAX));
    std::string text;
    for (const ane_llama::Json& step : trace["steps"].items()) {
      text += line(std::array{manager.room(), manager.sink_shift()});
      const Tensors& inputs = manager.prepare({ids_of(step["tokens"]), ids_of(step["parents"])});
      const auto* tokens = static_cast<const int32_t*>(inputs[0]);
      const auto* mask = static_cast<const float*>(inputs[3]);
      text += line(Ids(tokens, tokens + rows)) + line(manager.row_positions());
      text += line(std::vector(mask, mask + rows * (signature.cache_size + rows)));
      manager.commit(Tensors(3, zeros.data()), ids_of(step["commit"]));
      text += line(manager.slot_positions());
    }
    return text;
  });
}

// The time of each decode call in nanoseconds, on an engine that only takes turns with sets of
// outputs.
ANE_LLAMA_API const char* probe_host_time(const char* signature_json, const char* table,
                                          size_t size, void** outputs, size_t sets,
                                          int32_t n_steps) {
  struct FreeEngine : ane_llama::Engine {
    const Tensors& run(const Tensors& /*inputs*/) override { return sets[calls++ % sets.size()]; }
    std::vector<Tensors> sets;
    size_t calls = 0;
  };
  return answer([=] {
    const auto signature = ane_llama::Signature::parse(signature_json);
    const size_t count = signature.output_shapes().size();
    auto engine = std::make_unique<FreeEngine>();
    for (size_t set = 0; set < sets; ++set)
      engine->sets.emplace_back(outputs + set * count, outputs + (set + 1) * count);
    ane_llama::Decoder decoder(signature, std::move(engine),
                               {ane_llama::unzip({table, size}), signature.vocab_size}, {},
                               signature.vocab_size);
    ane_llama::Generation result;
    while (result.prompt.size() < signature.cache_size)
      result.prompt.push_back(static_cast<int32_t>(result.prompt.size()));
    ane_llama_params params = ane_llama_default_params();
    params.use_seed = true;
    params.n_sinks = 4;
    params.n_steps = n_steps;
    std::vector<int64_t> times;
    const auto note_time = [&] {
      if (!result.tokens.empty())
        times.push_back(std::chrono::steady_clock::now().time_since_epoch() /
                        std::chrono::nanoseconds(1));
      return true;
    };
    decoder.decode(params, {[](int32_t /*token*/) { return false; }, note_time}, result);
    return line(times);
  });
}
}
