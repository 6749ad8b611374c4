#include "tools/printer.h"

#include "base/os.h"
#include "base/utf8.h"
#include "tools/cli.h"

static void print_reasoning(printer *self, const char *text, size_t size) {
    byte_buffer harmless = {0};
    utf8_append_printable(&harmless, text, size);
    cli_progress_end();
    fputs(buffer_text(&harmless), stderr);
    buffer_free(&harmless);
    self->is_reasoning = true;
}

static void end_reasoning(printer *self) {
    if (self->is_reasoning)
        fputc('\n', stderr);
    self->is_reasoning = false;
}

static void on_part(void *context, const sluice_reply_part *part) {
    printer *self = context;
    if (self->only_answer && part->kind == SLUICE_PART_CONTENT) {
        end_reasoning(self);
        buffer_append(&self->text, part->text, part->size);
    } else if (self->only_answer && !self->is_quiet) {
        print_reasoning(self, part->text, part->size);
    }
}

bool printer_open(printer *self, const sluice_text *text, const sluice_chat *chat, sluice_error *error) {
    bool needs_parts = self->only_answer || self->options.stop_string_count;
    self->prints_ids = !sluice_text_describe(text)->has_tokenizer;
    self->parser =
        sluice_reply_new_with(text, needs_parts ? chat : NULL, &self->options, on_part, self, error);
    return self->parser != NULL;
}

static size_t printable_size(const printer *self) {
    return self->only_answer ? self->text.size : sluice_reply_kept(self->parser);
}

static bool print_news(printer *self) {
    if (self->text.failed)
        return fail_memory(&self->failure);
    size_t start = self->printed;
    self->printed = printable_size(self);
    return self->is_quiet ||
           cli_stream(buffer_text(&self->text) + start, self->printed - start, &self->failure);
}

static bool print_id(printer *self, int32_t id) {
    char word[16];
    int length = snprintf(word, sizeof word, "%s%d", self->token_count ? "," : "", (int)id);
    return self->is_quiet || cli_stream(word, (size_t)length, &self->failure);
}

bool printer_add(void *context, const sluice_token *token) {
    printer *self = context;
    if (!self->only_answer)
        buffer_append(&self->text, token->text, token->size);
    bool ok = self->prints_ids ? print_id(self, token->id)
                               : sluice_reply_feed(self->parser, token->text, token->size, &self->failure) &&
                                     print_news(self);
    self->token_count++;
    return ok && !sluice_reply_stop_string(self->parser) && !os_interrupted();
}

bool printer_finish(printer *self, sluice_error *error) {
    bool ok = !self->failure.status && sluice_reply_finish(self->parser, &self->failure) && print_news(self);
    end_reasoning(self);
    buffer_truncate(&self->text, self->printed);
    if (!ok)
        *error = self->failure;
    return ok && (self->is_quiet || !self->token_count || cli_stream("\n", 1, error));
}

void printer_close(printer *self) {
    sluice_reply_free(self->parser);
    buffer_free(&self->text);
}
