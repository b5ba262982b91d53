// The C header's functions. No exception gets past them.
#include <array>
#include <atomic>
#include <cstdio>

#include "model.h"

struct ane_llama_model {
  explicit ane_llama_model(const char* path)
      : model(path, ane_llama::read_contents, ane_llama::open_executorch) {}
  ane_llama::Model model;
  std::atomic<bool> busy = false;
};

namespace {

thread_local std::array<char, 2048> last_error =
    {};  // fixed, so that reporting a lack of memory needs none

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
    return failure(
        ANE_LLAMA_OUT_OF_MEMORY,
        "there is not enough memory. Free some, or export with a smaller `--cache_size`.");
  } catch (const std::exception& error) {
    return failure(ANE_LLAMA_FAILED, error.what());
  } catch (...) {
    return failure(ANE_LLAMA_FAILED,
                   "the callback threw an exception. Return false from it instead.");
  }
}

template <class Work>
ane_llama_status generating(ane_llama_model* handle, const ane_llama_params* params,
                            ane_llama_callback callback, void* context, Work work) noexcept {
  if (handle == nullptr)
    return failure(ANE_LLAMA_BAD_ARGUMENT, "the model is NULL. Open one with ane_llama_open.");
  if (handle->busy.exchange(true)) {
    return failure(ANE_LLAMA_BAD_ARGUMENT,
                   "the model is serving another call. Wait for that, or open the file twice.");
  }
  const ane_llama_status status = guarded([&] {
    work(handle->model, params == nullptr ? ane_llama_default_params() : *params,
         [=](const std::string& text) {
           return callback == nullptr || callback(text.c_str(), text.size(), context);
         });
  });
  handle->busy = false;
  return status;
}

const char* given(const char* text, const char* name) {
  if (text == nullptr)
    throw ane_llama::Error(ANE_LLAMA_BAD_ARGUMENT, std::string(name) + " is NULL. Give a text.");
  return text;
}

}  // namespace

const char* ane_llama_error(void) { return last_error.data(); }

ane_llama_status ane_llama_open(const char* path, ane_llama_model** model) {
  if (model == nullptr)
    return failure(ANE_LLAMA_BAD_ARGUMENT, "model is NULL. Give the address of a pointer.");
  *model = nullptr;
  return guarded([&] { *model = new ane_llama_model(given(path, "the path")); });
}

void ane_llama_close(ane_llama_model* model) { delete model; }

ane_llama_params ane_llama_default_params(void) {
  ane_llama_params params = {};
  params.temperature = 0.6;
  params.top_p = 0.9;
  params.repetition_penalty = 1;
  params.n_sinks = -1;
  params.speculation = true;
  return params;
}

ane_llama_status ane_llama_generate(ane_llama_model* model, const char* prompt,
                                    const ane_llama_params* params, ane_llama_callback callback,
                                    void* context) {
  return generating(model, params, callback, context,
                    [=](ane_llama::Model& opened, const auto& settings, const auto& show) {
                      opened.generate(given(prompt, "the prompt"), settings, show);
                    });
}

ane_llama_status ane_llama_chat(ane_llama_model* model, const ane_llama_message* messages,
                                size_t count, const ane_llama_params* params,
                                ane_llama_callback callback, void* context) {
  return generating(model, params, callback, context,
                    [=](ane_llama::Model& opened, const auto& settings, const auto& show) {
                      std::vector<ane_llama::Message> turns;
                      for (size_t index = 0; messages != nullptr && index < count; ++index) {
                        turns.push_back({given(messages[index].role, "a role"),
                                         given(messages[index].content, "a message's content")});
                      }
                      opened.chat(turns, settings, show);
                    });
}

ane_llama_result ane_llama_last_result(const ane_llama_model* model) {
  static const ane_llama::Generation none;
  const ane_llama::Generation& last = model == nullptr ? none : model->model.last;
  return {last.text.c_str(),
          last.text.size(),
          last.stop_reason == nullptr ? "" : last.stop_reason,
          last.prompt.data(),
          last.prompt.size(),
          last.tokens.data(),
          last.tokens.size(),
          last.reused_tokens,
          last.decode_calls,
          last.prefill_seconds,
          last.decode_seconds,
          last.evicted_tokens};
}
