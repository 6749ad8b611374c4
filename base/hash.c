#include "base/hash.h"

#include "base/checked.h"
#include "base/prefetch.h"

/* Where the library has it, this header redirects the calls below to SSE2, AVX2 or AVX-512 at run time. */
#ifdef HAVE_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#else
#include <xxhash.h>
#endif

uint64_t hash_bytes(const void *data, size_t size) {
    return XXH3_64bits(data, size);
}

uint64_t hash_seeded(const void *data, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(data, size, seed);
}

hash_stream *hash_stream_new(void) {
    hash_stream *stream = (hash_stream *)XXH3_createState();
    if (stream)
        hash_stream_reset(stream);
    return stream;
}

void hash_stream_free(hash_stream *stream) {
    XXH3_freeState((XXH3_state_t *)stream);
}

void hash_stream_reset(hash_stream *stream) {
    XXH3_64bits_reset((XXH3_state_t *)stream);
}

/* What is hashed has mostly just come from a drive, so memory is the limit, not the arithmetic. */
void hash_stream_add(hash_stream *stream, const void *data, size_t size) {
    enum { PIECE = 2048 };
    for (size_t at = 0; at < size; at += PIECE) {
        const uint8_t *piece = (const uint8_t *)data + at;
        prefetch_pages(piece, PIECE);
        XXH3_64bits_update((XXH3_state_t *)stream, piece, min_u64(PIECE, size - at));
    }
}

uint64_t hash_stream_digest(const hash_stream *stream) {
    return XXH3_64bits_digest((const XXH3_state_t *)stream);
}
