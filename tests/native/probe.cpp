// The library for Python's ctypes: its C header over an engine that Python supplies, and a few of
// its parts alone.
#include <algorithm>
#include <chrono>
#include <map>
#include <random>
#include <utility>

#include "file/json.h"
#include "model.h"
#include "params.h"
#include "text/reply.h"

namespace {

using ane_llama::Ids;
using ane_llama::Json;
using ane_llama::Role;
using ane_llama::Tensors;

// `sizes` has the inputs' shapes, one after the other.
using Call = void (*)(const char* method, const size_t* sizes, void* const* inputs, void** outputs);
Call next_engine = nullptr;
Call draft_engine = nullptr;  // serves once, since a draft model is opened first

class LentEngine : public ane_llama::Engine {
 public:
  const Tensors& run(const ane_llama::Method& method, const Tensors& inputs) override {
    Tensors& outputs = outputs_[method.name];
    outputs.resize(method.outputs.size());
    std::vector<size_t> sizes;
    for (const ane_llama::TensorSpec& input : method.inputs) {
      sizes.insert(sizes.end(), input.shape.begin(), input.shape.end());
    }
    call_(method.name.c_str(), sizes.data(), inputs.data(), outputs.data());
    return outputs;
  }

 private:
  Call call_ = draft_engine != nullptr ? std::exchange(draft_engine, nullptr) : next_engine;
  std::map<std::string, Tensors> outputs_;
};

Ids ids_of(const ane_llama::Json& list) {
  Ids ids;
  for (const ane_llama::Json& id : list.items()) ids.push_back(id.integer(-1, INT32_MAX));
  return ids;
}

ane_llama::Eviction chosen_in(const ane_llama::Json& settings) {
  const bool keydiff = settings["eviction"].is("keydiff");
  return {static_cast<size_t>(settings["n_sinks"].integer(0, INT32_MAX)),
          keydiff ? ANE_LLAMA_EVICT_KEYDIFF : ANE_LLAMA_EVICT_SINKS};
}

template <class T>
std::vector<T> input_with(Role role, const ane_llama::Method& method, const Tensors& inputs) {
  size_t place = 0;
  while (method.inputs.at(place).role != role) ++place;
  const auto* values = static_cast<const T*>(inputs[place]);
  return {values, values + method.inputs[place].bytes() / sizeof(T)};
}

// Results are lines of numbers, or a message after "!".
template <class Numbers>
std::string line(const Numbers& numbers) {
  std::string text;
  for (const auto number : numbers) text += std::to_string(static_cast<int64_t>(number)) + " ";
  return text + "\n";
}

std::string bytes_line(const std::string& text) {
  return line(std::vector<uint8_t>(text.begin(), text.end()));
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

ane_llama::Tables tables_of(const char* bytes, size_t size) {
  return ane_llama::Tables(ane_llama::Bytes::of({bytes, size}));
}

std::unique_ptr<ane_llama::Tokenizer> tokenizer;

ane_llama::Conversation conversation_of(const char* format, const Json& request) {
  const ane_llama::Chat chat{ane_llama::parse_messages(request["messages"]),
                             request["tools"].items(), request["variables"],
                             request["describe_tools"].is_true()};
  return ane_llama::encode_chat(Json::parse(format), *tokenizer, chat);
}

}  // namespace

std::unique_ptr<ane_llama::Engine> ane_llama::open_executorch(const std::string& /*path*/,
                                                              const Signature& /*signature*/,
                                                              const OpenOptions& /*options*/) {
  return std::make_unique<LentEngine>();
}

extern "C" {

ANE_LLAMA_API void probe_lend_engine(Call call) { next_engine = call; }

// The engine that was lent last.
ANE_LLAMA_API void probe_keep_for_draft_model() { draft_engine = next_engine; }

// The ids of a row's largest logits.
ANE_LLAMA_API const char* probe_top_ids(const char* signature_json, void** outputs, size_t row) {
  return answer([=] {
    const auto signature = ane_llama::Signature::parse(Json::parse(signature_json));
    const Tensors head(outputs, outputs + signature.head().outputs.size());
    return line(top_logits(signature, head, row, row, whole_parts(signature)).ids);
  });
}

ANE_LLAMA_API const char* probe_struct_sizes() {
  return answer(
      [] { return line(std::array{sizeof(ane_llama_params), sizeof(ane_llama_result)}); });
}

ANE_LLAMA_API const char* probe_tokenizer(const char* digest, size_t size) {
  return answer([=] {
    tokenizer = std::make_unique<ane_llama::Tokenizer>(tables_of(digest, size), INT32_MAX);
    return line(tokenizer->stop_ids);
  });
}

ANE_LLAMA_API const char* probe_encode(const char* text, size_t size) {
  return answer([=] { return line(tokenizer->encode_prompt({text, size})); });
}

// The bytes that may be shown after each id, up to a stop text, then the rest, and the reasoning.
ANE_LLAMA_API const char* probe_fragments(const char* prompt, const char* ids, const char* stops,
                                          size_t is_chat) {
  return answer([=] {
    const Json list = Json::parse(stops);
    std::vector<std::string> stop_texts;
    for (const Json& stop : list.items()) stop_texts.emplace_back(stop.text());
    const Ids before = ids_of(Json::parse(prompt));
    const auto think =
        is_chat != 0 ? ane_llama::ThinkTags(*tokenizer, before, true) : ane_llama::ThinkTags();
    ane_llama::Reply reply(*tokenizer, before, stop_texts, think, 0);
    std::string lines;
    for (const int32_t id : ids_of(Json::parse(ids))) {
      if (reply.push(id)) break;
      lines += bytes_line(reply.take().text);
    }
    reply.finish();
    lines += bytes_line(reply.take().text);
    return lines + bytes_line(reply.whole.reasoning);
  });
}

ANE_LLAMA_API const char* probe_chat(const char* format, const char* request) {
  return answer([=] {
    const ane_llama::Conversation found = conversation_of(format, Json::parse(request));
    return line(found.ids) + line(std::array{found.pinned, found.history});
  });
}

// A reply under the request's schema and tools. The model would write the ids of "script", and then
// random ones. Gives the streamed text, the reasoning, the calls, and whether it came to its end.
ANE_LLAMA_API const char* probe_steer(const char* format, const char* request_json) {
  return answer([=] {
    constexpr size_t kMostTokens = 600;
    const Json request = Json::parse(request_json);
    const ane_llama::Conversation chat = conversation_of(format, request);
    ane_llama::ReplyRules rules{
        request["schema"], {}, request["must_call"].is_true(), chat.call_forms, chat.end_tag};
    for (const Json& tool : request["tools"].items()) rules.functions.push_back(tool["function"]);
    const ane_llama::ThinkTags think(*tokenizer, chat.ids, true);
    ane_llama::Steering steering(rules, *tokenizer, chat.ids, think, tokenizer->stop_ids,
                                 tokenizer->vocab_size);
    ane_llama::Reply reply(*tokenizer, chat.ids, {}, think, 0);
    const Ids script = ids_of(request["script"]);
    std::mt19937 numbers(request["seed"].count());
    std::vector<float> logits(tokenizer->vocab_size);
    bool has_ended = false;
    for (size_t count = 0; count < kMostTokens && !has_ended; ++count) {
      for (size_t id = 0; id < logits.size(); ++id) {
        // Closing marks are likelier, so that random texts end.
        const bool closes =
            tokenizer->texts()[static_cast<int32_t>(id)].find_first_of("\"]}<") == 0;
        logits[id] = static_cast<float>(numbers() % (closes ? 1100 : 1000));
      }
      if (count < script.size()) logits[script[count]] = 9999;
      steering.apply(logits.data());
      const auto token =
          static_cast<int32_t>(std::max_element(logits.begin(), logits.end()) - logits.begin());
      steering.accept(token);
      if (!steering.is_stop(token)) reply.push(token);
      reply.take(steering.calls_start(false));
      has_ended = steering.is_stop(token) || steering.is_finished();
    }
    reply.finish();
    reply.take(steering.calls_start(true));
    return bytes_line(reply.whole.text) + bytes_line(reply.whole.reasoning) +
           bytes_line(ane_llama::calls_as_json(steering.calls())) + line(std::array{has_ended});
  });
}

// For each step of a trace: room and shift, the tokens, the positions, the mask, the slots and the
// evicted tokens. The signature has one head of two channels in fp32, and the frequency 0.01.
ANE_LLAMA_API const char* probe_trace(const char* signature_json, const char* trace_json) {
  return answer([=] {
    const auto signature = ane_llama::Signature::parse(Json::parse(signature_json));
    const auto trace = ane_llama::Json::parse(trace_json);
    const ane_llama::Method& body = signature.body();
    ane_llama::InputManager manager(signature);
    const ane_llama::KvCache& cache = *manager.lossy_caches().front();
    manager.reuse({0}, chosen_in(trace));
    Ids ids;
    std::string text;
    for (const ane_llama::Json& step : trace["steps"].items()) {
      if (step.has("keep")) {
        ids.resize(step["keep"].integer(0, INT32_MAX) + 1);
        ids.resize(manager.reuse(ids, chosen_in(trace)));
      }
      text += line(std::array{manager.room(), cache.sink_shift()});
      const ane_llama::Rows rows{ids_of(step["tokens"]), ids_of(step["parents"])};
      const Tensors& inputs = manager.prepare(rows);
      const std::vector<float> sines = input_with<float>(Role::kSin, body, inputs);
      std::vector<float> positions(signature.seq_length);
      for (size_t row = 0; row < positions.size(); ++row) {
        positions[row] = std::round(std::asin(sines[2 * row + 1]) * 100);
      }
      text += line(input_with<int32_t>(Role::kTokens, body, inputs)) + line(positions);
      text += line(input_with<float>(Role::kMask, body, inputs));

      std::vector<float> keys;
      for (const ane_llama::Json& key : step["keys"].items()) {
        for (const ane_llama::Json& value : key.items()) {
          keys.push_back(static_cast<float>(value.number()));
        }
      }
      keys.resize(2 * signature.seq_length);
      const Ids path = ids_of(step["commit"]);
      manager.commit(Tensors(body.outputs.size(), keys.data()), path);
      for (const int32_t row : path) ids.push_back(rows.tokens[row]);
      text += line(cache.slot_positions()) + line(std::array{manager.evicted_tokens()});
    }
    return text;
  });
}

// Feeds prompts to the lent engine's body. Between them, the cache lives only in a snapshot. For
// each prompt: the reused tokens, the evicted tokens and the sure window.
ANE_LLAMA_API const char* probe_feed(const char* signature_json, const char* prompts_json) {
  return answer([=] {
    const auto signature = ane_llama::Signature::parse(Json::parse(signature_json));
    auto snapshot = ane_llama::InputManager(signature).snapshot();
    LentEngine engine;
    std::string text;
    for (const ane_llama::Json& prompt : ane_llama::Json::parse(prompts_json).items()) {
      ane_llama::InputManager manager(signature);
      manager.restore(snapshot);
      const Ids ids = ids_of(prompt["ids"]);
      const size_t reused = manager.reuse(ids, chosen_in(prompt));
      for (size_t fed = reused; fed < ids.size();) {
        ane_llama::Rows rows;
        Ids path;
        for (int32_t row = 0; path.size() < manager.room() && fed < ids.size(); ++row) {
          rows.tokens.push_back(ids[fed++]);
          rows.parents.push_back(row - 1);
          path.push_back(row);
        }
        const Tensors& inputs = manager.prepare(rows);
        manager.commit(engine.run(manager.method(), inputs), path);
      }
      text += line(
          std::array{reused, manager.evicted_tokens(), manager.sure_window(chosen_in(prompt))});
      snapshot = manager.snapshot();
    }
    return text;
  });
}

// The time of each decode call in nanoseconds, on an engine that does nothing. `outputs` has the
// body's, and then `sets` sets of the head's, which take turns.
ANE_LLAMA_API const char* probe_host_time(const char* signature_json, const char* table,
                                          size_t size, void** outputs, size_t sets,
                                          int32_t n_steps) {
  struct FreeEngine : ane_llama::Engine {
    const Tensors& run(const ane_llama::Method& method, const Tensors& /*inputs*/) override {
      return method.name == "head" ? heads[calls++ % heads.size()] : body;
    }
    Tensors body;
    std::vector<Tensors> heads;
    size_t calls = 0;
  };
  return answer([=] {
    const auto signature = ane_llama::Signature::parse(Json::parse(signature_json));
    const size_t count = signature.head().outputs.size();
    void** heads = outputs + signature.body().outputs.size();
    auto engine = std::make_unique<FreeEngine>();
    engine->body.assign(outputs, heads);
    for (size_t set = 0; set < sets; ++set) {
      engine->heads.emplace_back(heads + set * count, heads + (set + 1) * count);
    }
    ane_llama::Decoder decoder(signature, std::move(engine),
                               {tables_of(table, size), signature.vocab_size}, {},
                               signature.vocab_size);
    ane_llama::Generation result;
    while (result.prompt.size() < signature.cache_size) {
      result.prompt.push_back(static_cast<int32_t>(result.prompt.size()));
    }
    ane_llama_params params = ane_llama::resolved(ane_llama_default_params(), signature);
    params.use_seed = true;
    params.n_steps = n_steps;
    std::vector<int64_t> times;
    const auto note_time = [&] {
      const auto now = std::chrono::steady_clock::now().time_since_epoch();
      if (!result.tokens.empty()) times.push_back(now / std::chrono::nanoseconds(1));
      return true;
    };
    decoder.decode(params, {[](int32_t /*token*/) { return false; }, note_time}, result);
    return line(times);
  });
}
}
