#include "tools/server/events.h"

#include <string.h>

/* The text, the name with its NUL, and the log-probabilities follow. */
typedef struct {
    event_kind kind;
    uint32_t choice;
    int32_t id;
    sluice_finish finish;
    bool has_broken_call;
    size_t text_size, name_size, logprobs_size;
} event_header;

void event_write(byte_buffer *events, const reply_event *event) {
    event_header header = {event->kind,
                           event->choice,
                           event->id,
                           event->finish,
                           event->has_broken_call,
                           event->size,
                           .name_size = event->name ? strlen(event->name) + 1 : 0,
                           .logprobs_size = event->logprobs ? sizeof *event->logprobs : 0};
    buffer_append(events, &header, sizeof header);
    buffer_append(events, event->text, header.text_size);
    buffer_append(events, event->name, header.name_size);
    buffer_append(events, event->logprobs, header.logprobs_size);
}

bool event_read(event_reader *reader, reply_event *event) {
    if (reader->at == reader->events.size || reader->events.failed) {
        buffer_truncate(&reader->events, reader->at = 0);
        return false;
    }
    event_header header;
    memcpy(&header, reader->events.data + reader->at, sizeof header);
    const char *text = reader->events.data + reader->at + sizeof header, *name = text + header.text_size;
    memcpy(&reader->logprobs, name + header.name_size, header.logprobs_size);
    reader->at += sizeof header + header.text_size + header.name_size + header.logprobs_size;
    *event = (reply_event){.kind = header.kind,
                           .choice = header.choice,
                           .text = text,
                           .name = header.name_size ? name : NULL,
                           .size = header.text_size,
                           .id = header.id,
                           .logprobs = header.logprobs_size ? &reader->logprobs : NULL,
                           .finish = header.finish,
                           .has_broken_call = header.has_broken_call};
    return true;
}
