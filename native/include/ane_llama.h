/* Run a .pte that `ane-llama export` wrote: text in, text out. All text is UTF-8.
 *
 * A model serves one call at a time, from any thread. Different models may run side by side.
 *
 * A struct that begins with `size` can grow. Start from zeros, which are the defaults, and set
 * `size`: `ane_llama_request request = {.size = sizeof request};`. The other structs never change.
 */
#ifndef ANE_LLAMA_H
#define ANE_LLAMA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ANE_LLAMA_API __attribute__((visibility("default")))

typedef struct ane_llama_model ane_llama_model;

typedef enum ane_llama_status {
  ANE_LLAMA_OK = 0,
  ANE_LLAMA_BAD_ARGUMENT = 1,
  /* The file is missing, damaged or cut off. */
  ANE_LLAMA_BAD_FILE = 2,
  /* Another format, or a backend, tokenizer or template that this build lacks. */
  ANE_LLAMA_UNSUPPORTED = 3,
  /* The prompt, or a chat's system prompt or last turn, leaves no room for a reply. */
  ANE_LLAMA_TOO_LONG = 4,
  ANE_LLAMA_OUT_OF_MEMORY = 5,
  /* The model could not run, or gave logits that are not finite. */
  ANE_LLAMA_FAILED = 6,
  /* The progress callback stopped the opening. */
  ANE_LLAMA_CANCELLED = 7,
  /* A saved prompt is damaged, or another model made it. It may be saved again. */
  ANE_LLAMA_STALE_PROMPT = 8,
  /* The model wrote a tool call that cannot be used. */
  ANE_LLAMA_BAD_CALL = 9
} ane_llama_status;

/* The cause of this thread's last failure, and the way out. Valid until its next failure. */
ANE_LLAMA_API const char* ane_llama_error(void);

/* Replaces ExecuTorch's log and abort handlers, for the whole process. Its errors then go into
 * ane_llama_error(), its other lines are dropped, and a failed assertion in a call of ours becomes
 * an error. Call it once, before ane_llama_open, unless your program has handlers of its own. */
ANE_LLAMA_API void ane_llama_install_executorch_hooks(void);

/* Checks the whole file against its checksum, and loads it. On failure *model is NULL. */
ANE_LLAMA_API ane_llama_status ane_llama_open(const char* path, ane_llama_model** model);
ANE_LLAMA_API void ane_llama_close(ane_llama_model* model);

typedef struct ane_llama_open_options {
  size_t size;
  /* For Core ML: "cpu_and_ne", "cpu_only", "cpu_and_gpu" or "all". NULL is the file's. */
  const char* compute_units;
  /* Where Core ML's compiled pieces are kept, in under 256 bytes. NULL is ExecuTorch's folder. */
  const char* cache_directory;
  /* Gets a fraction from 0 to 1, before each piece of the network loads. Return false to cancel. */
  bool (*progress)(double fraction, void* context);
  void* context;
  /* Only for a file that something else vouches for, as in a signed app. A damaged file can then
   * crash the program. */
  bool skip_checksum;
  /* The path of a much smaller file of the same family, for more tokens per call. Or NULL. */
  const char* draft_model;
} ane_llama_open_options;

/* options may be NULL. */
ANE_LLAMA_API ane_llama_status ane_llama_open_with(const char* path,
                                                   const ane_llama_open_options* options,
                                                   ane_llama_model** model);

/* The model owns the texts. */
typedef struct ane_llama_info {
  size_t size;
  size_t vocab_size;
  size_t seq_length;
  size_t cache_size;
  size_t max_seq_length;
  const char* backend;       /* "coreml" or "xnnpack" */
  const char* compute_units; /* that it was allowed, which is not where it runs */
  const char* fingerprint;   /* differs between exports */
  bool has_chat;
  bool has_tools; /* its chat template has a place for them that this runner can fill */
} ane_llama_info;

ANE_LLAMA_API ane_llama_status ane_llama_model_info(const ane_llama_model* model,
                                                    ane_llama_info* info);

/* Both write at most `capacity` values, and give the whole count: if that is more, call again. They
 * may run beside any call but ane_llama_close.
 *
 * With `as_prompt`, the names of special tokens are read and BOS is added, as ane_llama_generate
 * does. Otherwise all is plain text. */
ANE_LLAMA_API ane_llama_status ane_llama_tokenize(const ane_llama_model* model, const char* text,
                                                  size_t length, bool as_prompt, int32_t* ids,
                                                  size_t capacity, size_t* count);
/* Special tokens print nothing. No NUL is added. */
ANE_LLAMA_API ane_llama_status ane_llama_detokenize(const ane_llama_model* model,
                                                    const int32_t* ids, size_t count, char* text,
                                                    size_t capacity, size_t* length);

/* Empties the cache. */
ANE_LLAMA_API ane_llama_status ane_llama_reset(ane_llama_model* model);
/* All that the cache holds, in the file that Python's save_state writes. It replaces no file but a
 * saved prompt. */
ANE_LLAMA_API ane_llama_status ane_llama_save_state(ane_llama_model* model, const char* path);
/* On failure the cache is as it was. */
ANE_LLAMA_API ane_llama_status ane_llama_load_state(ane_llama_model* model, const char* path);

/* How many tokens the cache holds. Of a longer text, some are evicted. */
ANE_LLAMA_API size_t ane_llama_cache_size(const ane_llama_model* model);

typedef enum ane_llama_eviction {
  ANE_LLAMA_EVICT_SINKS = 0,  /* a full cache drops the oldest tokens after the sinks */
  ANE_LLAMA_EVICT_KEYDIFF = 1 /* or, in each head, those with the most ordinary keys */
} ane_llama_eviction;

/* For a sampling field: the model's own setting, or ours where the model states none. */
#define ANE_LLAMA_MODEL_DEFAULT (-2147483647)

/* Start from ane_llama_default_params(). */
typedef struct ane_llama_params {
  /* The sampling fields start as ANE_LLAMA_MODEL_DEFAULT. Beside each is our value. */
  double temperature;        /* 0.6; 0 is greedy */
  double top_p;              /* 0.9 */
  double min_p;              /* 0 */
  double repetition_penalty; /* 1 */
  int32_t top_k;             /* 0, no limit */

  /* New tokens at most. 0 is no limit, but in a chat it is as many as cannot evict the question. */
  int32_t n_steps;
  /* Prompt plus output. 0 is the file's limit, or in a chat none. */
  int32_t max_seq_length;
  /* First tokens that are never evicted. -1 is the default. */
  int32_t n_sinks;
  ane_llama_eviction eviction;
  uint64_t seed;
  /* Starts as false, for a random seed. */
  bool use_seed;
  /* Starts as true. Tokens come from the model's own distribution either way, but rounding differs:
   * in fp16 or with 8-bit activations, a seed can give other text without it. */
  bool speculation;
  /* Texts to end before, beside the model's own. They may hold the names of special tokens. */
  const char* const* stop;
  size_t stop_count;
} ane_llama_params;

ANE_LLAMA_API ane_llama_params ane_llama_default_params(void);
/* The same, with the numbers that this model gives the sampling fields and n_sinks. */
ANE_LLAMA_API ane_llama_params ane_llama_model_params(const ane_llama_model* model);

/* Gets the answer, without reasoning or tool calls, in whole characters, with a NUL after them. It
 * is also called with an empty text before each call of the model. Return false to cancel, which is
 * no failure. */
typedef bool (*ane_llama_callback)(const char* text, size_t length, void* context);

/* Continue a prompt. Only what it does not share with the last call is fed. params and callback may
 * be NULL. */
ANE_LLAMA_API ane_llama_status ane_llama_generate(ane_llama_model* model, const char* prompt,
                                                  const ane_llama_params* params,
                                                  ane_llama_callback callback, void* context);

typedef struct ane_llama_message {
  /* "system" at most once and first; then "user" and "assistant" in turn, ending with "user". */
  const char* role;
  const char* content;
} ane_llama_message;

/* Answer a conversation. Give all of it each time. Earlier turns may be evicted, but a last turn
 * that cannot fit in the cache is refused. */
ANE_LLAMA_API ane_llama_status ane_llama_chat(ane_llama_model* model,
                                              const ane_llama_message* messages, size_t count,
                                              const ane_llama_params* params,
                                              ane_llama_callback callback, void* context);

/* All that ane_llama_generate and ane_llama_chat do, and more. Give `prompt` or `messages`. */
typedef struct ane_llama_request {
  size_t size;
  const char* prompt;
  /* JSON, as OpenAI's: [{"role": "user", "content": "Hello"}]. After an assistant's message with
   * "tool_calls" comes a message of the role "tool" for each. */
  const char* messages;
  const ane_llama_params* params;
  /* The answer is JSON that fits it. It is complete if the stop reason is "stop_token". */
  const char* json_schema;
  /* JSON: [{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}]
   */
  const char* tools;
  /* "auto", "none", "required", or a tool's name. NULL is "auto". */
  const char* tool_choice;
  /* JSON, such as {"enable_thinking": false}. */
  const char* template_variables;
  /* A path at which to save the prompt once it is fed, unless it was loaded from there. */
  const char* save_prompt;
  ane_llama_callback on_text;
  ane_llama_callback on_reasoning; /* never with an empty text */
  void* context;
  /* Where the template has no place for tools, list them in the system prompt and do not refuse. */
  bool describe_tools;
} ane_llama_request;

ANE_LLAMA_API ane_llama_status ane_llama_respond(ane_llama_model* model,
                                                 const ane_llama_request* request);

typedef struct ane_llama_result {
  const char* text;
  size_t text_length;
  /* "stop_token", "stop_text", "n_steps", "max_seq_length" or "cancelled" */
  const char* stop_reason;
  const int32_t* prompt_token_ids;
  size_t prompt_token_count;
  const int32_t* token_ids;
  size_t token_count;
  size_t reused_tokens; /* of the prompt, that the cache held already */
  size_t decode_calls;
  double prefill_seconds;
  double decode_seconds;
} ane_llama_result;

/* Of the last call that succeeded. The model owns the memory, until its next such call or its
 * closing. */
ANE_LLAMA_API ane_llama_result ane_llama_last_result(const ane_llama_model* model);
/* How many tokens of that call's prompt and reply the cache no longer holds. */
ANE_LLAMA_API size_t ane_llama_last_evicted_tokens(const ane_llama_model* model);

/* The rest of that call's result, in memory that lives as long. */
typedef struct ane_llama_reply {
  size_t size;
  const char* reasoning;
  size_t reasoning_length;
  /* A JSON list, as a message's "tool_calls". The arguments fit the tools' schemas. */
  const char* tool_calls;
  /* Empty, or what went wrong that did not stop the reply. */
  const char* warning;
  size_t prefill_calls;
  /* Of weights and of the cache, by all the calls of the model. */
  uint64_t bytes_read;
} ane_llama_reply;

ANE_LLAMA_API ane_llama_status ane_llama_last_reply(const ane_llama_model* model,
                                                    ane_llama_reply* reply);

#ifdef __cplusplus
}
#endif

#endif
