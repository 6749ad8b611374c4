/* A sequence's state as a file holds it: the recurrent state, that of one checkpoint, and then the pages in
 * order, each with every layer's keys and values. */
#ifndef RUNTIME_KV_IMAGE_H
#define RUNTIME_KV_IMAGE_H

#include "runtime/kv/kv_cache.h"

typedef struct {
    uint32_t length;
    uint32_t checkpoint; /* 0 without one */
    uint8_t *windows;    /* for each page, 1 if the windowed layers' part of it is there; NULL if all are */
} kv_image;

/* Fills `windows` for a sequence, and returns whether it holds all of them. */
bool kv_list_windows(const kv_sequence *sequence, uint8_t *windows);

/* Whether it has the windows that its length and its checkpoint need. */
bool kv_image_is_whole(const kv_layout *layout, kv_image image);
uint64_t kv_image_bytes(const kv_layout *layout, kv_image image);

/* `data` is NULL for a part that the sequence does not hold: zeros to write, or bytes to skip. */
typedef bool kv_image_visitor(void *context, void *data, uint64_t size, sluice_error *error);

/* Call `visit` for each part of the image, in order: with the bytes to write, where whatever lies past the
 * length is zeros, or with the sequence's memory to read into. */
bool kv_image_write(kv_sequence *sequence, kv_image image, kv_image_visitor *visit, void *context,
                    sluice_error *error);
bool kv_image_read(kv_sequence *sequence, kv_image image, kv_image_visitor *visit, void *context,
                   sluice_error *error);

/* Gives an empty sequence the image's length and blank blocks for the parts worth keeping, to be read into.
 * `checkpoint` may differ from the image's in a model with no recurrent state, and may be 0. */
bool kv_image_allocate(kv_sequence *sequence, kv_image image, uint32_t checkpoint, sluice_error *error);
/* An upper bound on the blocks that kv_image_allocate takes. */
block_counts kv_image_blocks(const kv_layout *layout, uint32_t length, bool with_checkpoint);

#endif
