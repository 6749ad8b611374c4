/* GGUF's tensor types. A quantized row is a series of blocks, each with its own scales. */
#ifndef CONVERT_SOURCE_GGUF_BLOCKS_H
#define CONVERT_SOURCE_GGUF_BLOCKS_H

#include "convert/source/stored.h"

typedef struct block_format {
    code_format codes;
    uint32_t columns, bytes; /* of a block */
    /* Gives span `index` of a block. The span starts as zeros. */
    void (*decode)(const uint8_t *block, unsigned index, code_span *span);
} block_format;

/* Sets the type and the size of a tensor that has its shape, from GGUF's number for the type. */
bool set_gguf_type(stored_tensor *tensor, uint32_t number, sluice_error *error);

#endif
