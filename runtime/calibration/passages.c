/* The text that ships with Sluice. A language model wrote passages.txt for this purpose. Its passages lie
 * between lines of "%%", in an order that makes any stretch varied, and a chat is one of JSON. */
#include <stdlib.h>
#include <string.h>

#include "runtime/calibration/calibrate.h"
#include "runtime/text/text.h"

static const char SEPARATOR[] = "\n%%\n";

typedef struct {
    const sluice_text *text;
    byte_buffer ids;
    sluice_error *error;
} encoding;

/* Takes over the ids. */
static bool append_ids(encoding *self, int32_t *ids, size_t count) {
    buffer_append(&self->ids, ids, count * sizeof *ids);
    sluice_text_free(ids);
    return !self->ids.failed || fail_memory(self->error);
}

static bool encode_prose(encoding *self, const char *passage, size_t size, unsigned flags) {
    int32_t *ids;
    size_t count;
    return sluice_encode(self->text, passage, size, flags, &ids, &count, self->error) &&
           append_ids(self, ids, count);
}

static char *member_text(const json_t *chat, const char *key) {
    byte_buffer text = {0};
    json_append(&text, json_member(chat, key) ? json_member(chat, key) : json_null(), JSON_ENCODE_ANY);
    return buffer_take(&text);
}

static bool encode_chat(encoding *self, const char *passage, size_t size) {
    json_t *parsed = json_parse(passage, size, "a shipped chat", 0, self->error);
    if (!parsed)
        return false;
    char *messages = member_text(parsed, "messages"), *tools = member_text(parsed, "tools");
    sluice_chat chat = {messages, tools, "{\"add_generation_prompt\": false}"};
    int32_t *ids;
    size_t count;
    bool ok = ((messages && tools) || fail_memory(self->error)) &&
              sluice_chat_encode(self->text, &chat, &ids, &count, self->error) &&
              append_ids(self, ids, count);
    free(tools);
    free(messages);
    json_decref(parsed);
    return ok;
}

/* A chat that no template takes is read as the JSON that it is. */
static bool encode_passage(encoding *self, const char *passage, size_t size) {
    if (string_starts_with(passage, "{\"")) {
        if (encode_chat(self, passage, size))
            return true;
        if (self->error->status == SLUICE_E_MEMORY)
            return false;
    }
    return encode_prose(self, passage, size, 0) && encode_prose(self, "\n\n", 2, 0);
}

static bool encode_passages(encoding *self) {
    bool ok = encode_prose(self, "", 0, SLUICE_ENCODE_START);
    for (const char *passage = calibration_passages_txt; ok && passage;) {
        const char *end = strstr(passage, SEPARATOR);
        ok = encode_passage(self, passage, end ? (size_t)(end - passage) : strlen(passage));
        passage = end ? end + strlen(SEPARATOR) : NULL;
    }
    return ok;
}

bool sluice_calibration_text(sluice_text *text, int32_t **ids, size_t *count, sluice_error *error) {
    encoding self = {.text = text, .error = error};
    text_stop_clock(text, true);
    bool ok = encode_passages(&self);
    text_stop_clock(text, false);
    if (!ok)
        buffer_free(&self.ids);
    *ids = (int32_t *)self.ids.data;
    *count = self.ids.size / sizeof **ids;
    return ok;
}
