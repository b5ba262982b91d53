// The C header's functions. No exception gets past them.
#include <array>
#include <atomic>
#include <cstdio>

#include "arguments.h"
#include "model.h"
#include "params.h"

namespace {

std::unique_ptr<ane_llama::Model> open_model(const std::string& path,
                                             const ane_llama::OpenOptions& options,
                                             std::unique_ptr<ane_llama::Model> draft_model) {
  return std::make_unique<ane_llama::Model>(
      path, [&](const std::string& file) { return ane_llama::read_contents(file, options); },
      [&](const std::string& file, const ane_llama::Signature& signature) {
        return ane_llama::open_executorch(file, signature, options);
      },
      std::move(draft_model));
}

// It is small, so it has no share of the progress. It can still be cancelled.
std::unique_ptr<ane_llama::Model> open_draft_model(const ane_llama::OpenOptions& options) {
  if (options.draft_model.empty()) return nullptr;
  ane_llama::OpenOptions own = options;
  own.progress = [&options](double /*fraction*/) { return options.progress(0); };
  return open_model(options.draft_model, own, nullptr);
}

}  // namespace

struct ane_llama_model {
  ane_llama_model(const char* path, const ane_llama::OpenOptions& options)
      : owned(open_model(path, options, open_draft_model(options))),
        model(*owned),
        compute_units(options.compute_units.empty() ? model.signature().compute_units
                                                    : options.compute_units) {
    if (model.signature().backend != "coreml") compute_units = "cpu_only";
  }

  std::unique_ptr<ane_llama::Model> owned;
  ane_llama::Model& model;
  std::string compute_units;
  std::atomic<bool> busy = false;
};

namespace {

using ane_llama::not_null;

constexpr const char* kNoModel = "the model is NULL. Open one with ane_llama_open.";
// Fixed, so that reporting a lack of memory needs none.
constexpr size_t kErrorBytes = 2048;
thread_local std::array<char, kErrorBytes> last_error = {};

ane_llama_status failure(ane_llama_status status, const char* message) noexcept {
  static_cast<void>(std::snprintf(last_error.data(), last_error.size(), "%s", message));
  return status;
}

template <class Work>
ane_llama_status guarded(Work work) noexcept {
  try {
    work();
    return ANE_LLAMA_OK;
  } catch (const ane_llama::Error& error) {
    return failure(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return failure(ANE_LLAMA_OUT_OF_MEMORY,
                   "there is not enough memory. Free some, or export with a smaller "
                   "`--cache_size`.");
  } catch (const std::exception& error) {
    return failure(ANE_LLAMA_FAILED, error.what());
  } catch (...) {
    return failure(ANE_LLAMA_FAILED,
                   "the callback threw an exception. Return false from it instead.");
  }
}

// Does the work while no other call may use the model.
template <class Work>
ane_llama_status exclusively(ane_llama_model* handle, Work work) noexcept {
  if (handle == nullptr) return failure(ANE_LLAMA_BAD_ARGUMENT, kNoModel);
  if (handle->busy.exchange(true)) {
    return failure(ANE_LLAMA_BAD_ARGUMENT,
                   "the model is serving another call. Wait for that, or open the file twice.");
  }
  const ane_llama_status status = guarded(work);
  handle->busy = false;
  return status;
}

const ane_llama::Model& opened(const ane_llama_model* handle) {
  if (handle == nullptr) throw ane_llama::bad_argument(kNoModel);
  return handle->model;
}

ane_llama::Model::Callback with_context(ane_llama_callback on_text, ane_llama_callback on_reasoning,
                                        void* context) {
  return [=](const ane_llama::Fragment& fragment) {
    const auto show = [context](ane_llama_callback callback, const std::string& text) {
      return callback == nullptr || callback(text.c_str(), text.size(), context);
    };
    return (fragment.reasoning.empty() || show(on_reasoning, fragment.reasoning)) &&
           show(on_text, fragment.text);
  };
}

// As much as fits, and the whole count.
template <class Values, class T>
void copy_out(const Values& values, T* out, size_t capacity, size_t* count) {
  *not_null(count, "count") = values.size();
  if (capacity > 0)
    std::copy_n(values.begin(), std::min(capacity, values.size()), not_null(out, "the buffer"));
}

const ane_llama::Generation& last_generation(const ane_llama_model* handle) {
  static const ane_llama::Generation none;
  return handle == nullptr ? none : handle->model.last();
}

}  // namespace

const char* ane_llama_error(void) { return last_error.data(); }

ane_llama_status ane_llama_open(const char* path, ane_llama_model** model) {
  return ane_llama_open_with(path, nullptr, model);
}

ane_llama_status ane_llama_open_with(const char* path, const ane_llama_open_options* options,
                                     ane_llama_model** model) {
  if (model == nullptr) {
    return failure(ANE_LLAMA_BAD_ARGUMENT, "model is NULL. Give the address of a pointer.");
  }
  *model = nullptr;
  return guarded([&] {
    *model = new ane_llama_model(not_null(path, "the path"), ane_llama::open_options_of(options));
  });
}

void ane_llama_close(ane_llama_model* model) { delete model; }

size_t ane_llama_cache_size(const ane_llama_model* model) {
  return model == nullptr ? 0 : model->model.signature().cache_size;
}

ane_llama_params ane_llama_default_params(void) {
  ane_llama_params params = {};
  params.temperature = ANE_LLAMA_MODEL_DEFAULT;
  params.top_p = ANE_LLAMA_MODEL_DEFAULT;
  params.top_k = ANE_LLAMA_MODEL_DEFAULT;
  params.min_p = ANE_LLAMA_MODEL_DEFAULT;
  params.repetition_penalty = ANE_LLAMA_MODEL_DEFAULT;
  params.n_sinks = ane_llama::kDefaultSinks;
  params.speculation = true;
  return params;
}

ane_llama_params ane_llama_model_params(const ane_llama_model* model) {
  const ane_llama_params params = ane_llama_default_params();
  return model == nullptr ? params : ane_llama::resolved(params, model->model.signature());
}

ane_llama_status ane_llama_generate(ane_llama_model* model, const char* prompt,
                                    const ane_llama_params* params, ane_llama_callback callback,
                                    void* context) {
  return exclusively(model, [=] {
    model->model.respond({ane_llama::or_default(params), not_null(prompt, "the prompt")},
                         with_context(callback, nullptr, context));
  });
}

ane_llama_status ane_llama_chat(ane_llama_model* model, const ane_llama_message* messages,
                                size_t count, const ane_llama_params* params,
                                ane_llama_callback callback, void* context) {
  return exclusively(model, [=] {
    model->model.respond({ane_llama::or_default(params), "", ane_llama::chat_of(messages, count)},
                         with_context(callback, nullptr, context));
  });
}

ane_llama_result ane_llama_last_result(const ane_llama_model* model) {
  const ane_llama::Generation& last = last_generation(model);
  ane_llama_result result = {};
  result.text = last.text.c_str();
  result.text_length = last.text.size();
  result.stop_reason = last.stop_reason == nullptr ? "" : last.stop_reason;
  result.prompt_token_ids = last.prompt.data();
  result.prompt_token_count = last.prompt.size();
  result.token_ids = last.tokens.data();
  result.token_count = last.tokens.size();
  result.reused_tokens = last.reused_tokens;
  result.decode_calls = last.decode_calls;
  result.prefill_seconds = last.prefill_seconds;
  result.decode_seconds = last.decode_seconds;
  return result;
}

size_t ane_llama_last_evicted_tokens(const ane_llama_model* model) {
  return last_generation(model).evicted_tokens;
}

ane_llama_status ane_llama_respond(ane_llama_model* model, const ane_llama_request* request) {
  return exclusively(model, [=] {
    const ane_llama_request given = ane_llama::read_sized(request, "the request");
    model->model.respond(ane_llama::request_of(given),
                         with_context(given.on_text, given.on_reasoning, given.context));
  });
}

ane_llama_status ane_llama_last_reply(const ane_llama_model* model, ane_llama_reply* reply) {
  return guarded([=] {
    const ane_llama::Generation& last = opened(model).last();
    ane_llama_reply found = {};
    found.reasoning = last.reasoning.c_str();
    found.reasoning_length = last.reasoning.size();
    found.tool_calls = last.tool_calls.c_str();
    found.warning = last.warning.c_str();
    found.prefill_calls = last.prefill_calls;
    found.bytes_read = last.bytes_read;
    ane_llama::write_sized(found, reply, "the reply");
  });
}

ane_llama_status ane_llama_model_info(const ane_llama_model* model, ane_llama_info* info) {
  return guarded([=] {
    const ane_llama::Signature& signature = opened(model).signature();
    ane_llama_info found = {};
    found.vocab_size = signature.vocab_size;
    found.seq_length = signature.seq_length;
    found.cache_size = signature.cache_size;
    found.max_seq_length = signature.max_seq_length;
    found.backend = signature.backend.c_str();
    found.compute_units = model->compute_units.c_str();
    found.fingerprint = model->model.fingerprint().c_str();
    found.has_chat = model->model.has_chat();
    found.has_tools = model->model.has_tools();
    ane_llama::write_sized(found, info, "the info");
  });
}

ane_llama_status ane_llama_tokenize(const ane_llama_model* model, const char* text, size_t length,
                                    bool as_prompt, int32_t* ids, size_t capacity, size_t* count) {
  return guarded([=] {
    copy_out(opened(model).tokenize({not_null(text, "the text"), length}, as_prompt), ids, capacity,
             count);
  });
}

ane_llama_status ane_llama_detokenize(const ane_llama_model* model, const int32_t* ids,
                                      size_t count, char* text, size_t capacity, size_t* length) {
  return guarded([=] {
    const ane_llama::Ids given(count == 0 ? ids : not_null(ids, "ids"), ids + count);
    copy_out(opened(model).detokenize(given), text, capacity, length);
  });
}

ane_llama_status ane_llama_reset(ane_llama_model* model) {
  return exclusively(model, [=] { model->model.reset(); });
}

ane_llama_status ane_llama_save_state(ane_llama_model* model, const char* path) {
  return exclusively(model, [=] { model->model.save_state(not_null(path, "the path")); });
}

ane_llama_status ane_llama_load_state(ane_llama_model* model, const char* path) {
  return exclusively(model, [=] { model->model.load_state(not_null(path, "the path")); });
}
