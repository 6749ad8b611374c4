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

/* What is hashed has mostly just come from a drive, so memory is the limit, not the arithmetic. Hints make
 * Intel's cores half as fast again, and AMD's a fifth slower. */
static bool prefetching_pays(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("intel");
#else
    return false;
#endif
}

void hash_stream_add(hash_stream *stream, const void *data, size_t size) {
    enum { PIECE = 2048 };
    const uint8_t *at = data;
    for (; prefetching_pays() && size > PIECE; at += PIECE, size -= PIECE) {
        prefetch_pages(at, PIECE);
        XXH3_64bits_update((XXH3_state_t *)stream, at, PIECE);
    }
    XXH3_64bits_update((XXH3_state_t *)stream, at, size);
}

uint64_t hash_stream_digest(const hash_stream *stream) {
    return XXH3_64bits_digest((const XXH3_state_t *)stream);
}
