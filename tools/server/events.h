/* What the model's thread says of a request's replies, in no API's terms. Events travel in a byte buffer. */
#ifndef TOOLS_SERVER_EVENTS_H
#define TOOLS_SERVER_EVENTS_H

#include "base/buffer.h"
#include "sluice/text.h"

typedef enum {
    EVENT_PROMPT_TOKEN, /* `id`, if the prompt is scored; these come first, and the first has no `logprobs` */
    EVENT_REASONING,    /* a piece of `text` */
    EVENT_CONTENT,      /* the same */
    EVENT_CALL,      /* begins a call of the function `name`; `text` is the model's own id for it, or empty */
    EVENT_ARGUMENTS, /* a piece of the last call's arguments, in `text` */
    EVENT_CALL_END,  /* that call has proved well-formed */
    EVENT_TOKEN,     /* `id`, after the events that it released */
    EVENT_END,       /* of this choice, for the reason `finish`; `text` is the stop string, or empty */
} event_kind;

typedef struct {
    event_kind kind;
    uint32_t choice;
    const char *text, *name;
    size_t size; /* of `text` */
    int32_t id;
    const sluice_logprobs *logprobs; /* if they were asked for, and the token is no stop id or is scored */
    sluice_finish finish;
    bool has_broken_call; /* at the end: a streamed call broke off, so its arguments are not JSON */
} reply_event;

void event_write(byte_buffer *events, const reply_event *event);

/* Starts as {0}. */
typedef struct {
    byte_buffer events;
    size_t at;
    sluice_logprobs logprobs;
} event_reader;

/* False at the end, where it empties the buffer. The event is valid until the reader changes. */
bool event_read(event_reader *reader, reply_event *event);

#endif
