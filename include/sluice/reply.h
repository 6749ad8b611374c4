/* An assistant's reply, in the syntax that the chat template teaches: taking it apart, and constraining it.
 */
#ifndef SLUICE_REPLY_H
#define SLUICE_REPLY_H

#include "sluice/text.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Taking a reply apart ---- */

typedef struct sluice_reply sluice_reply;

typedef enum {
    SLUICE_PART_REASONING, /* a piece of it */
    SLUICE_PART_CONTENT,   /* the same */
    SLUICE_PART_TOOL_CALL, /* a whole, well-formed call; the text is its arguments, as a JSON object */
    /* These two come before it, and only if the options ask for them. */
    SLUICE_PART_CALL_START,     /* the text is the model's own id for the call, or empty */
    SLUICE_PART_CALL_ARGUMENTS, /* a piece of them */
} sluice_reply_part_kind;

/* Valid during the callback only. */
typedef struct {
    sluice_reply_part_kind kind;
    const char *text; /* ends in a NUL */
    size_t size;
    const char *name; /* of the function called, otherwise NULL */
} sluice_reply_part;

/* For the reply to `chat`: its prompt may have opened the reasoning already, and its tools give the
 * arguments' types. Without tools nothing is taken for a call. */
SLUICE_API sluice_reply *sluice_reply_new(const sluice_text *text, const sluice_chat *chat,
                                          void (*on_part)(void *context, const sluice_reply_part *part),
                                          void *context, sluice_error *error);
/* Takes the next piece of text. However a reply is cut into pieces, its parts add up to the same. */
SLUICE_API bool sluice_reply_feed(sluice_reply *reply, const char *piece, size_t size, sluice_error *error);
/* Releases what was held back. A call that is malformed or unfinished comes out as content. */
SLUICE_API bool sluice_reply_finish(sluice_reply *reply, sluice_error *error);
SLUICE_API void sluice_reply_free(sluice_reply *reply);

typedef enum {
    SLUICE_CALLS_WHOLE,   /* only SLUICE_PART_TOOL_CALL */
    SLUICE_CALLS_CHECKED, /* a call's start and arguments too, once it has proved well-formed */
    /* The same as they are written. If the call then proves malformed or is cut off, its pieces do not add up
     * to valid JSON, no SLUICE_PART_TOOL_CALL follows, and all its text comes out as content. */
    SLUICE_CALLS_STREAMED,
} sluice_reply_calls;

/* A zeroed struct gives what sluice_reply_new does. */
typedef struct {
    sluice_reply_calls calls;
    /* The reply ends before the first of them in its content; those in reasoning or a call do not count. Give
     * them here in place of sluice_request, and keep them until the reply is freed. */
    const char *const *stop_strings;
    size_t stop_string_count;
    bool has_format; /* a grammar holds the answer to a schema, so a quote at its start opens a JSON string */
} sluice_reply_options;

/* If `chat` is NULL, all the text is content. */
SLUICE_API sluice_reply *sluice_reply_new_with(const sluice_text *text, const sluice_chat *chat,
                                               const sluice_reply_options *options,
                                               void (*on_part)(void *context, const sluice_reply_part *part),
                                               void *context, sluice_error *error);
/* The stop string that has ended the reply, or NULL. No part follows it, so end the generation. */
SLUICE_API const char *sluice_reply_stop_string(const sluice_reply *reply);
/* How many of the bytes fed so far are sure to come before any stop string. It is for showing a reply as it
 * was written, markup and all. */
SLUICE_API size_t sluice_reply_kept(const sluice_reply *reply);

/* ---- Constraining a reply ---- */

struct sluice_grammar;

typedef struct {
    const char *schema; /* JSON Schema of the answer, or NULL for free text */
    bool must_call;     /* tool_choice is required, or names a tool */
    const char *tool;   /* the only one that may be called, or NULL */
    bool single_call;
} sluice_reply_rules;

/* The grammar of the replies to `chat` that keep the rules, for sluice_generation_set_grammar. Reasoning is
 * left free. Tools with "strict": true follow their schemas, or are refused. Under must_call the others do
 * too, as far as can be enforced, with a note to `monitor`. An error says which of the schema or the tools is
 * at fault.
 *
 * `*grammar` is NULL if nothing is constrained, or only single_call: end such a reply at its first call. */
SLUICE_API bool sluice_reply_grammar(const sluice_text *text, const sluice_chat *chat,
                                     const sluice_reply_rules *rules, const sluice_monitor *monitor,
                                     struct sluice_grammar **grammar, sluice_error *error);

#ifdef __cplusplus
}
#endif
#endif
