/* A reply, then the chat template that teaches its syntax, the tools, and a stop string. However the reply is
 * cut, its parts must add up to the same, and only a whole call's arguments may be valid JSON. */
#include "base/json.h"
#include "base/utf8.h"
#include "tests/fuzz/harness.h"

enum { REPLY, TEMPLATE, TOOLS, STOP };

typedef struct {
    sluice_reply_calls mode;
    byte_buffer log; /* the parts, with a heading wherever their kind changes */
    sluice_reply_part_kind last;
    byte_buffer arguments; /* that have come in pieces */
    bool has_open_call;
} listener;

static bool is_object(const char *text) {
    json_t *value = json_loads(text, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    bool result = json_is_object(value);
    json_decref(value);
    return result;
}

static void abandon_call(listener *self) {
    if (self->has_open_call)
        assert_true(self->mode == SLUICE_CALLS_STREAMED && self->arguments.size &&
                    !is_object(self->arguments.data));
    self->has_open_call = false;
    buffer_truncate(&self->arguments, 0);
}

static void on_part(void *context, const sluice_reply_part *part) {
    listener *self = context;
    assert_true(utf8_is_valid(part->text, part->size) && part->text[part->size] == '\0');
    if (part->kind != self->last || part->kind == SLUICE_PART_TOOL_CALL)
        buffer_printf(&self->log, "\xff%d %s:", (int)part->kind, part->name ? part->name : "");
    buffer_append(&self->log, part->text, part->size);
    self->last = part->kind;

    if (part->kind == SLUICE_PART_CALL_ARGUMENTS) {
        assert_true(self->has_open_call);
        buffer_append(&self->arguments, part->text, part->size);
        return;
    }
    if (part->kind == SLUICE_PART_TOOL_CALL) {
        assert_true(is_object(part->text));
        assert_true(self->mode == SLUICE_CALLS_WHOLE ||
                    strcmp(part->text, buffer_text(&self->arguments)) == 0);
        self->has_open_call = false;
    }
    abandon_call(self);
    self->has_open_call = part->kind == SLUICE_PART_CALL_START;
}

/* False if the chat or the stop string is refused. */
static bool read_in_pieces(const sluice_text *text, const sluice_chat *chat,
                           const sluice_reply_options *options, const byte_buffer *reply, size_t step,
                           byte_buffer *log) {
    sluice_error error = {0};
    listener heard = {options->calls, .last = SLUICE_PART_TOOL_CALL};
    sluice_reply *parser = sluice_reply_new_with(text, chat, options, on_part, &heard, &error);
    if (!accepted(parser, &error))
        return false;
    for (size_t at = 0; at < reply->size; at += step)
        assert_ok(sluice_reply_feed(parser, reply->data + at, min_u64(step, reply->size - at), &error),
                  &error);
    assert_ok(sluice_reply_finish(parser, &error), &error);
    abandon_call(&heard);
    size_t kept = sluice_reply_kept(parser);
    const char *stop = sluice_reply_stop_string(parser);
    assert_true(stop ? string_starts_with(reply->data + kept, stop) : kept == reply->size);
    sluice_reply_free(parser);
    buffer_free(&heard.arguments);
    *log = heard.log;
    return true;
}

static void compare_cuts(const sluice_text *text, const sluice_chat *chat,
                         const sluice_reply_options *options, const byte_buffer *reply) {
    byte_buffer by_byte = {0}, at_once = {0};
    if (read_in_pieces(text, chat, options, reply, 1, &by_byte) &&
        read_in_pieces(text, chat, options, reply, MIB, &at_once))
        assert_true(by_byte.size == at_once.size &&
                    memcmp(buffer_text(&by_byte), buffer_text(&at_once), at_once.size) == 0);
    buffer_free(&by_byte);
    buffer_free(&at_once);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input_parts parts = parts_split(data, size);
    sluice_text *text = text_with_template(parts.of[TEMPLATE]);
    if (text) {
        byte_buffer reply = {0};
        utf8_append_repaired(&reply, parts.of[REPLY].bytes, parts.of[REPLY].size);
        sluice_chat chat = {"[{\"role\": \"user\", \"content\": \"?\"}]", parts.of[TOOLS].bytes, NULL};
        const char *stop = parts.of[STOP].bytes;
        for (sluice_reply_calls mode = SLUICE_CALLS_WHOLE; mode <= SLUICE_CALLS_STREAMED; mode++)
            compare_cuts(text, &chat, &(sluice_reply_options){mode, &stop, stop != NULL, size % 2}, &reply);
        buffer_free(&reply);
    }
    parts_free(&parts);
    return 0;
}
