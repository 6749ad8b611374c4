/* The reply parser. Each state reads up to the next of its markers; text that may be the beginning of one
 * waits for the next piece. */
#include <stdlib.h>

#include "base/utf8.h"
#include "runtime/text/stream.h"
#include "runtime/text/text.h"
#include "runtime/text/unicode.h"

#define THINK_OPENER "<think>"

typedef enum {
    STATE_START, /* nothing but white space so far, so the reasoning may yet open */
    STATE_REASONING,
    STATE_CONTENT,
    STATE_CALL,
    STATE_HEADER, /* of one of gpt-oss's messages: its channel and its recipient */
} reply_state;

enum { MAX_MARKERS = 3 };

struct sluice_reply {
    void (*on_part)(void *context, const sluice_reply_part *part);
    void *context;
    json_t *tools;
    const call_syntax *syntax; /* NULL without tools */
    bool has_channels;

    reply_state state;
    byte_buffer pending;
    byte_buffer space;  /* white space held back; dropped before a call or the reasoning's end */
    bool after_marker;  /* no text was sent since the last marker, so blank lines are dropped */
    byte_buffer block;  /* the header or the calls being read */
    byte_buffer opener; /* of the block of calls; with channels, the function's name */
};

static marked_text view(const byte_buffer *buffer) {
    return (marked_text){buffer_text(buffer), NULL, buffer->size};
}

static void enter(sluice_reply *self, reply_state state) {
    self->state = state;
    self->after_marker = true;
    buffer_truncate(&self->space, 0);
}

/* ---- Sending ---- */

/* Sends what `space` holds. */
static void flush(sluice_reply *self, sluice_reply_part_kind kind, size_t skipped) {
    if (self->space.size > skipped && !self->space.failed)
        self->on_part(self->context, &(sluice_reply_part){kind, self->space.data + skipped,
                                                          self->space.size - skipped, NULL});
    buffer_truncate(&self->space, 0);
    self->after_marker = false;
}

static void send_text(sluice_reply *self, sluice_reply_part_kind kind, marked_text text) {
    size_t end = unicode_skip_back(text, text.size, unicode_is_space);
    if (end > 0) {
        buffer_append(&self->space, text.bytes, end);
        size_t blank = self->after_marker ? unicode_skip(view(&self->space), 0, unicode_is_space) : 0;
        while (blank > 0 && self->space.data[blank - 1] != '\n')
            blank--;
        flush(self, kind, blank);
    }
    buffer_append(&self->space, text.bytes + end, text.size - end);
}

/* Sends the block's calls, or if any is malformed, all of its text. `closer` is "" at the reply's end. */
static void send_calls(sluice_reply *self, const char *closer) {
    call_list calls = {.tools = self->tools};
    marked_text block = view(&self->block);
    bool ok = self->has_channels
                  ? calls_add(&calls, view(&self->opener), block)
                  : (*closer || !self->syntax->needs_closer) && self->syntax->parse(&calls, block);
    self->block.failed |= calls.found.failed;
    if (ok && calls.found.size && !self->block.failed) {
        for (const char *name = calls.found.data; name < calls.found.data + calls.found.size;) {
            const char *arguments = name + strlen(name) + 1;
            self->on_part(self->context,
                          &(sluice_reply_part){SLUICE_PART_TOOL_CALL, arguments, strlen(arguments), name});
            name = arguments + strlen(arguments) + 1;
        }
        enter(self, STATE_CONTENT);
    } else if (self->has_channels) {
        send_text(self, SLUICE_PART_CONTENT, block);
    } else {
        send_text(self, SLUICE_PART_CONTENT, view(&self->opener));
        send_text(self, SLUICE_PART_CONTENT, block);
        send_text(self, SLUICE_PART_CONTENT, marked_trusted(closer));
    }
    self->state = STATE_CONTENT;
    buffer_truncate(&self->block, 0);
    buffer_truncate(&self->opener, 0);
    buffer_free(&calls.found);
}

/* ---- States ---- */

static void list_markers(const sluice_reply *self, const char *markers[MAX_MARKERS]) {
    if (self->state == STATE_HEADER) {
        markers[0] = "<|message|>";
    } else if (self->has_channels) {
        markers[0] = "<|end|>";
        markers[1] = "<|call|>";
        markers[2] = "<|return|>";
    } else if (self->state == STATE_REASONING) {
        markers[0] = "</think>";
    } else if (self->state == STATE_CALL) {
        markers[0] = self->syntax->closer;
    } else if (self->syntax) {
        memcpy(markers, self->syntax->openers, sizeof self->syntax->openers);
    }
}

static void read_text(sluice_reply *self, marked_text text) {
    if (self->state == STATE_CALL || self->state == STATE_HEADER)
        buffer_append(&self->block, text.bytes, text.size);
    else
        send_text(self, self->state == STATE_REASONING ? SLUICE_PART_REASONING : SLUICE_PART_CONTENT, text);
}

/* Such as "<|channel|>analysis", or "<|channel|>commentary to=functions.F <|constrain|>json". */
static void read_header(sluice_reply *self) {
    static const char recipient[] = "to=functions.";
    const char *header = buffer_text(&self->block), *function = strstr(header, recipient);
    enter(self, strstr(header, "<|channel|>analysis") ? STATE_REASONING : STATE_CONTENT);
    if (function && json_array_size(self->tools)) {
        function += strlen(recipient);
        buffer_append(&self->opener, function, strcspn(function, " \n<"));
        self->state = STATE_CALL;
    }
    buffer_truncate(&self->block, 0);
}

static void read_marker(sluice_reply *self, const char *marker) {
    if (self->state == STATE_HEADER) {
        read_header(self);
        return;
    }
    if (self->state == STATE_CALL) {
        send_calls(self, marker);
    } else if (self->state == STATE_CONTENT && !self->has_channels) {
        buffer_append_text(&self->opener, marker);
        self->state = STATE_CALL;
    } else {
        enter(self, STATE_CONTENT);
    }
    if (self->has_channels)
        enter(self, STATE_HEADER);
}

/* Returns how much of the text it has used, and stays in STATE_START if it cannot tell yet. */
static size_t read_start(sluice_reply *self, marked_text text, bool is_last) {
    size_t start = unicode_skip(text, 0, unicode_is_space);
    buffer_append(&self->space, text.bytes, start);
    marked_text rest = marked_slice(text, start, text.size), opener = marked_trusted(THINK_OPENER);
    if (marked_starts_with(rest, opener)) {
        enter(self, STATE_REASONING);
        return start + opener.size;
    }
    if (is_last || !marked_starts_with(opener, rest))
        self->state = STATE_CONTENT;
    return start;
}

static void read_pending(sluice_reply *self, bool is_last) {
    marked_text text = view(&self->pending);
    if (!is_last)
        text.size = utf8_complete_prefix(text.bytes, text.size);
    size_t at = self->state == STATE_START ? read_start(self, text, is_last) : 0;
    while (self->state != STATE_START && at < text.size) {
        const char *markers[MAX_MARKERS] = {0};
        list_markers(self, markers);
        marker_match match = find_marker(marked_slice(text, at, text.size), markers, MAX_MARKERS);
        size_t end = match.index == SIZE_MAX && is_last ? text.size : at + match.start;
        read_text(self, marked_slice(text, at, end));
        at = end;
        if (match.index == SIZE_MAX)
            break;
        read_marker(self, markers[match.index]);
        at += strlen(markers[match.index]);
    }
    buffer_consume(&self->pending, at);
}

/* ---- The interface ---- */

static bool check_memory(const sluice_reply *self, sluice_error *error) {
    return !(self->pending.failed || self->space.failed || self->block.failed || self->opener.failed) ||
           fail_memory(error);
}

bool sluice_reply_feed(sluice_reply *reply, const char *piece, size_t size, sluice_error *error) {
    buffer_append(&reply->pending, piece, size);
    read_pending(reply, false);
    return check_memory(reply, error);
}

bool sluice_reply_finish(sluice_reply *reply, sluice_error *error) {
    read_pending(reply, true);
    if (reply->state == STATE_CALL)
        send_calls(reply, "");
    /* An unfinished header is dropped. If it has no markup at all, it was plain text and is sent as such. */
    if (reply->state == STATE_HEADER && !strstr(buffer_text(&reply->block), "<|"))
        send_text(reply, SLUICE_PART_CONTENT, view(&reply->block));
    if (reply->state != STATE_REASONING && !reply->after_marker)
        flush(reply, SLUICE_PART_CONTENT, 0);
    buffer_truncate(&reply->block, 0);
    return check_memory(reply, error);
}

static bool opens_reasoning(marked_text prompt) {
    prompt = unicode_trim(prompt);
    marked_text end = marked_slice(prompt, saturating_sub(prompt.size, strlen(THINK_OPENER)), prompt.size);
    return marked_is(end, THINK_OPENER) && !marked_any(end);
}

static bool prepare(sluice_reply *self, const sluice_text *text, const sluice_chat *chat,
                    sluice_error *error) {
    marked_buffer prompt = {0};
    allowance memory = text_allowance(text);
    const chat_template *template = chat_template_for(text, chat, memory, error);
    bool ok = template && chat_render(text, chat, &prompt, &memory, error) &&
              (self->tools = conversation_tools(chat, &memory, error));
    if (ok) {
        self->syntax = json_array_size(self->tools) ? template->calls : NULL;
        self->has_channels = template->has_channels;
        if (self->has_channels)
            enter(self, STATE_HEADER);
        else if (opens_reasoning(marked_view(&prompt)))
            enter(self, STATE_REASONING);
    }
    marked_free(&prompt);
    return ok;
}

sluice_reply *sluice_reply_new(const sluice_text *text, const sluice_chat *chat,
                               void (*on_part)(void *context, const sluice_reply_part *part), void *context,
                               sluice_error *error) {
    sluice_reply *self = malloc(sizeof *self);
    if (self)
        *self = (sluice_reply){.on_part = on_part, .context = context};
    if (self ? prepare(self, text, chat, error) : fail_memory(error))
        return self;
    sluice_reply_free(self);
    return NULL;
}

void sluice_reply_free(sluice_reply *reply) {
    if (!reply)
        return;
    json_decref(reply->tools);
    buffer_free(&reply->pending);
    buffer_free(&reply->space);
    buffer_free(&reply->block);
    buffer_free(&reply->opener);
    free(reply);
}
