/* Text in and out of a model: the tokenizer, the chat template and generation.
 *
 * Calls that take a const sluice_text are safe from any number of threads. Arrays and strings that a call
 * returns through a pointer are the caller's, to be released with sluice_text_free. Strings end in a NUL
 * that their size does not count. */
#ifndef SLUICE_TEXT_H
#define SLUICE_TEXT_H

#include "sluice/container.h"
#include "sluice/runtime.h"
#include "sluice/sampling.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sluice_text sluice_text;

/* Reads a container's tokenizer, template and generation defaults, and none of its weights. Any of the
 * three may be absent: the calls that need a missing one say so. */
SLUICE_API sluice_text *sluice_text_open(const char *path, sluice_error *error);
SLUICE_API void sluice_text_close(sluice_text *text);
SLUICE_API void sluice_text_free(void *result);

/* Fails if sluice_text_open would on a container of these files. What a run can override, the template and
 * the sampling defaults, gets only a note if it is of no use. */
SLUICE_API bool sluice_text_check(const sluice_text_files *files, const sluice_monitor *monitor,
                                  sluice_error *error);

typedef struct {
    bool has_tokenizer, has_template;
    uint32_t vocabulary;     /* ids that the tokenizer knows, or 0; a model may have more rows */
    const int32_t *stop_ids; /* each of them ends a reply */
    size_t stop_id_count;
    sluice_sampling sampling; /* what the publisher recommends, over the library's defaults */
} sluice_text_info;

/* Lives as long as `text`. */
SLUICE_API const sluice_text_info *sluice_text_describe(const sluice_text *text);

/* Replaces the container's chat template with Jinja source. After a failure the old one remains. */
SLUICE_API bool sluice_text_set_template(sluice_text *text, const char *source, size_t size,
                                         sluice_error *error);

/* The context that the model was made for. No option makes room for more. */
SLUICE_API uint32_t sluice_text_longest_context(const sluice_text *text);

/* ---- Memory ----
 *
 * A tokenizer, a text or a conversation can need a hundred times its own size. Within a limit, work that
 * would need more fails with SLUICE_E_MEMORY before it takes it. */

/* As sluice_text_open, taking at most `bytes`. */
SLUICE_API sluice_text *sluice_text_open_within(const char *path, uint64_t bytes, sluice_error *error);

/* Limits each later call that encodes, renders, sets a template or begins a reply; its result counts too. No
 * such call may be under way. At first there is no limit. */
SLUICE_API void sluice_text_limit_memory(sluice_text *text, uint64_t bytes);

typedef struct {
    uint64_t held;       /* by the tokenizer and the template */
    uint64_t unbudgeted; /* the part that a model does not foresee: count it in sluice_options.reserved */
} sluice_text_memory;

SLUICE_API sluice_text_memory sluice_text_measure(const sluice_text *text);

/* ---- Tokens ---- */

enum {
    SLUICE_ENCODE_START = 1, /* begin with the start token, if the model has one */
    SLUICE_ENCODE_PLAIN = 2, /* spell out text such as <|im_end|> instead of matching added tokens */
};

/* The ids that Hugging Face tokenizers gives. Broken UTF-8 is refused. */
SLUICE_API bool sluice_encode(const sluice_text *text, const char *string, size_t size, unsigned flags,
                              int32_t **ids, size_t *count, sluice_error *error);

/* The text of a whole sequence, added tokens included. Broken UTF-8 becomes U+FFFD. `size` may be NULL. */
SLUICE_API bool sluice_decode(const sluice_text *text, const int32_t *ids, size_t count, char **string,
                              size_t *size, sluice_error *error);

/* One token's bytes, which may be part of a character and have no NUL after them. They live as long as
 * `text`. An unknown id has none. */
SLUICE_API const char *sluice_token_bytes(const sluice_text *text, int32_t id, size_t *size);

/* ---- Conversations ---- */

/* JSON text, shaped as in OpenAI's chat API. */
typedef struct {
    const char *messages;  /* [{"role": "user", "content": "Hello"}, ...] */
    const char *tools;     /* [{"type": "function", "function": {...}}, ...], or NULL */
    const char *variables; /* for the template, such as {"enable_thinking": false}, or NULL */
} sluice_chat;

/* The prompt for the assistant's next turn (unless `variables` sets "add_generation_prompt" to false), as
 * transformers renders it. What the template would refuse or drop is first rewritten, as docs/text.md says.
 * Two variables work with every template: "continue_final_message": true ends the prompt inside the
 * assistant's last message, and "reasoning_effort" goes from "none" to "max". A conversation that is
 * malformed, or that the template still rejects, gives SLUICE_E_ARGUMENT. `size` may be NULL. */
SLUICE_API bool sluice_chat_render(const sluice_text *text, const sluice_chat *chat, char **prompt,
                                   size_t *size, sluice_error *error);

/* That prompt's ids. Text such as <|im_end|> in a user's message or a tool's result stays text, which
 * sluice_encode on the rendered prompt could not ensure. */
SLUICE_API bool sluice_chat_encode(const sluice_text *text, const sluice_chat *chat, int32_t **ids,
                                   size_t *count, sluice_error *error);

/* Shows the model how the chat template opens a message. Recurrent and windowed layers can go back only to
 * where they have kept their state, and from now on they keep it where messages begin. */
SLUICE_API void sluice_model_learn_messages(sluice_model *model, const sluice_text *text);

/* ---- Generation ---- */

/* Valid during the callback only. */
typedef struct {
    int32_t id;
    /* The text that this token releases: whole characters, and nothing that may yet turn out to begin a
     * stop string, so often more or less than its own. The pieces add up to the outcome's text. */
    const char *text;
    size_t size;
    bool is_stop_id;                 /* ends the reply and has no text of its own */
    const sluice_logprobs *logprobs; /* NULL unless the sampling settings ask for them */
} sluice_token;

typedef struct {
    const int32_t *prompt;
    size_t prompt_count;
    size_t max_tokens;               /* 0 for no limit but the room left in the context */
    const sluice_sampling *sampling; /* NULL for the container's defaults */
    const char *const *stop_strings; /* the reply ends before the first of them */
    size_t stop_string_count;
    bool ignore_stop_ids;
    const sluice_monitor *monitor; /* the prefill's progress */
    /* Called once for every new token; may be NULL. Returning false ends the reply, which is no error. */
    bool (*on_token)(void *context, const sluice_token *token);
    void *context;
} sluice_request;

typedef enum {
    SLUICE_FINISH_STOP_ID,
    SLUICE_FINISH_STOP_STRING,
    SLUICE_FINISH_LENGTH,    /* max_tokens */
    SLUICE_FINISH_CONTEXT,   /* the context is full */
    SLUICE_FINISH_CALLBACK,  /* on_token returned false */
    SLUICE_FINISH_CANCELLED, /* sluice_generation_end came first; never from sluice_generate */
} sluice_finish;

typedef struct {
    sluice_finish finish;
    int32_t *ids; /* the new tokens, with the stop id if there was one */
    size_t count;
    char *text; /* valid UTF-8, without the stop id or stop string; empty without a tokenizer */
    size_t size;
    size_t prompt_count, reused_count; /* the second were in the session already */
    double prefill_seconds;            /* for prompt_count - reused_count tokens */
    double decode_seconds;             /* for count - 1 tokens: the first token comes with the prompt */
} sluice_outcome;

/* Continues a prompt, reusing what the session holds of it. Afterwards the session holds the prompt and
 * every new token but the last. A prompt that leaves no room gives SLUICE_E_CONTEXT. Without a tokenizer
 * there are ids but no text. After a failure the outcome is empty. */
SLUICE_API bool sluice_generate(const sluice_text *text, sluice_session *session,
                                const sluice_request *request, sluice_outcome *outcome, sluice_error *error);
SLUICE_API void sluice_outcome_free(sluice_outcome *outcome);

/* ---- Generating step by step ----
 *
 * sluice_generate is begin, steps until done, and end. Making those calls yourself lets many replies share
 * each pass over the weights, and adds hooks for a token mask and for drafts. On a CPU, a reply is the same
 * whatever it is stepped with.
 *
 * Until it ends, a generation needs its session to itself. The model may free a session from
 * sluice_model_session_for when another is used, so give those that run together sessions of your own.
 *
 * A generation takes 28 bytes for each id of the vocabulary, and with a draft hook 4 * (max_drafts + 1)
 * more. The budget covers one without a hook; count the rest in sluice_options.reserved. */

typedef struct sluice_generation sluice_generation;

/* The most that one takes without hooks, for a prompt and a reply of `length` tokens, apart from the text. */
SLUICE_API uint64_t sluice_generation_bytes(const sluice_model *model, size_t length);

/* Checks the request and reads its prompt into the session, as sluice_generate does. The request is copied,
 * except for its stop strings, which like `text` must last until the end. */
SLUICE_API sluice_generation *sluice_generation_begin(const sluice_text *text, sluice_session *session,
                                                      const sluice_request *request, sluice_error *error);

/* The same, for a reply that an earlier generation of this request had begun but not ended. The session reads
 * `reply` along with the prompt. The first step reports those tokens again, without masks or
 * log-probabilities, and then samples the one that the earlier generation would have. */
SLUICE_API sluice_generation *sluice_generation_resume(const sluice_text *text, sluice_session *session,
                                                       const sluice_request *request, const int32_t *reply,
                                                       size_t count, sluice_error *error);

/* Called once before each token is sampled, with the reply so far, which never loses a token. `allowed` has
 * `vocabulary` bits, all set: clear bit id % 32 of word id / 32 to forbid a token. Returning false fails the
 * generation, with `error` if the hook has filled it. */
typedef bool (*sluice_mask_hook)(void *context, const int32_t *reply, size_t count, uint32_t *allowed,
                                 uint32_t vocabulary, sluice_error *error);

/* Guesses what follows `ids`, which are the prompt and the reply so far. Writes up to `capacity` ids and
 * returns how many, which may be 0. The next pass checks them all, and each that is right saves a pass. On a
 * CPU, the tokens are those that the same seed gives without drafts. */
typedef size_t (*sluice_draft_hook)(void *context, const int32_t *ids, size_t count, int32_t *draft,
                                    size_t capacity);

/* Call these between steps. A NULL hook removes the one before. `max_drafts` is 1 to SLUICE_MAX_ROLLBACK.
 * A draft hook takes the place of the model's own drafts. */
SLUICE_API bool sluice_generation_set_mask(sluice_generation *generation, sluice_mask_hook hook,
                                           void *context, sluice_error *error);
SLUICE_API bool sluice_generation_set_draft(sluice_generation *generation, sluice_draft_hook hook,
                                            void *context, uint32_t max_drafts, sluice_error *error);

/* Gives each generation that is not done its next token, and more where its drafts were right. Up to 64 share
 * a pass; a first token needs none. The list may differ from step to step. Callbacks run inside this call,
 * and must not step, change or end any generation of the list, or change its session.
 *
 * A generation that fails is done, keeps its error for sluice_generation_end, and does not affect the others.
 * The call itself fails, having done nothing, only if one is NULL, or they are not on distinct sessions of
 * one model. */
SLUICE_API bool sluice_generations_step(sluice_generation *const *generations, size_t count,
                                        sluice_error *error);

/* Its counts so far. */
SLUICE_API sluice_draft_stats sluice_generation_draft_stats(const sluice_generation *generation);

/* Whether it has finished or failed. */
SLUICE_API bool sluice_generation_is_done(const sluice_generation *generation);

/* Frees the generation, and gives its outcome or its error. One that is not done is cancelled, and its
 * outcome is the reply so far. `outcome` may be NULL. The session holds the tokens that sluice_generate
 * leaves. */
SLUICE_API bool sluice_generation_end(sluice_generation *generation, sluice_outcome *outcome,
                                      sluice_error *error);

#ifdef __cplusplus
}
#endif

#include "sluice/reply.h"

#endif
