// The C header's functions. No exception gets past them.
#include <array>
#include <atomic>
#include <cstdio>

#include "model.h"
#include "params.h"

struct ane_llama_model {
  explicit ane_llama_model(const char* path)
      : model(path, ane_llama::read_contents, ane_llama::open_executorch) {}

  ane_llama::Model model;
  std::atomic<bool> busy = false;
};

namespace {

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
  if (handle == nullptr) {
    return failure(ANE_LLAMA_BAD_ARGUMENT, "the model is NULL. Open one with ane_llama_open.");
  }
  if (handle->busy.exchange(true)) {
    return failure(ANE_LLAMA_BAD_ARGUMENT,
                   "the model is serving another call. Wait for that, or open the file twice.");
  }
  const ane_llama_status status = guarded(work);
  handle->busy = false;
  return status;
}

const char* not_null(const char* text, const std::string& name) {
  if (text != nullptr) return text;
  throw ane_llama::Error(ANE_LLAMA_BAD_ARGUMENT, name + " is NULL. Give a text.");
}

ane_llama_params or_default(const ane_llama_params* params) {
  return params == nullptr ? ane_llama_default_params() : *params;
}

ane_llama::Model::Callback with_context(ane_llama_callback callback, void* context) {
  return [callback, context](const std::string& text) {
    return callback == nullptr || callback(text.c_str(), text.size(), context);
  };
}

std::vector<ane_llama::Message> read_messages(const ane_llama_message* messages, size_t count) {
  std::vector<ane_llama::Message> read;
  if (messages == nullptr) return read;
  for (size_t index = 0; index < count; ++index) {
    const char* role = not_null(messages[index].role, "a role");
    const char* content = not_null(messages[index].content, "a message's content");
    read.push_back({role, content});
  }
  return read;
}

const ane_llama::Generation& last_generation(const ane_llama_model* handle) {
  static const ane_llama::Generation none;
  return handle == nullptr ? none : handle->model.last();
}

}  // namespace

const char* ane_llama_error(void) { return last_error.data(); }

ane_llama_status ane_llama_open(const char* path, ane_llama_model** model) {
  if (model == nullptr) {
    return failure(ANE_LLAMA_BAD_ARGUMENT, "model is NULL. Give the address of a pointer.");
  }
  *model = nullptr;
  return guarded([&] { *model = new ane_llama_model(not_null(path, "the path")); });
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
    model->model.generate(not_null(prompt, "the prompt"), or_default(params),
                          with_context(callback, context));
  });
}

ane_llama_status ane_llama_chat(ane_llama_model* model, const ane_llama_message* messages,
                                size_t count, const ane_llama_params* params,
                                ane_llama_callback callback, void* context) {
  return exclusively(model, [=] {
    model->model.chat(read_messages(messages, count), or_default(params),
                      with_context(callback, context));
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
