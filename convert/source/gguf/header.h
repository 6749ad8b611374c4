/* The start of a GGUF file: typed metadata under dotted keys, then each tensor's name, shape, type and place.
 */
#ifndef CONVERT_SOURCE_GGUF_HEADER_H
#define CONVERT_SOURCE_GGUF_HEADER_H

#include "convert/source/stored.h"

#define MAX_GGUF_HEADER_BYTES (64 * MIB)
enum { MAX_GGUF_KEYS = 1024, MAX_GGUF_NAME = 255, MAX_GGUF_TENSORS = 1 << 16, MAX_GGUF_RANK = 4 };

/* The tokenizer's arrays, which as JSON values would take many times their size. */
typedef enum { LIST_TOKENS, LIST_MERGES, LIST_TOKEN_TYPES, LIST_SCORES, GGUF_LISTS } gguf_list_kind;

typedef struct {
    size_t count, offset; /* in the header's bytes */
} gguf_list;

typedef struct {
    byte_buffer bytes;
    json_t *metadata;            /* without the lists, and with null for any other array that is long */
    gguf_list lists[GGUF_LISTS]; /* of strings, strings, int32 and f32; empty if absent */
} gguf_header;

bool is_gguf(const void *start, size_t size);

/* Appends the file's tensors, having checked their places. Their shapes are in the order of safetensors, and
 * without any outer dimension of 1. Free the header after a failure too. */
bool gguf_read_header(const origin_file *file, gguf_header *header, stored_list *tensors,
                      sluice_error *error);
void gguf_header_free(gguf_header *header);

typedef struct {
    const char *bytes; /* with no zero after them */
    size_t size;
} gguf_string;

/* The string at `*offset` in a list, which then moves on to the next. */
gguf_string gguf_next_string(const gguf_header *header, size_t *offset);

#endif
