/* Trellis-coded quantization, for the types of 3 and 2 bits.
 *
 * A code of b bits chooses among 2^(b + 1) levels, which are dealt in turn into four subsets. Its upper bits
 * say which level of a subset. Its last bit belongs to a path of 32, and says which subset together with the
 * two path bits before it:
 *
 *     subset[n] = 2 * (path[n] ^ path[n - 2]) + path[n - 1]
 *
 * That is Ungerboeck's code of four states. The encoder searches all paths, and leaves about 0.7 of the
 * squared error of rounding each weight alone. The decoder needs no state: a path is one lane, and two shifts
 * give the subsets of 16 weights at once.
 *
 * A tile has the upper bits first, then a step of paths for each half of its columns. The even bits of a path
 * serve the half's first quarter and the odd bits its second, so that subsets come out as a plane of 2 bits.
 * Two upper bits are an ordinary plane. A single one is laid out as the path is, and its table is written
 * twice over, so that a kernel need not mask off its neighbour. */
#ifndef CONTAINER_TRELLIS_H
#define CONTAINER_TRELLIS_H

#include "container/weights.h"

enum { TRELLIS_LENGTH = 32, TRELLIS_STATES = 4, TRELLIS_SUBSET_COUNT = 4 };

/* For one lane or a vector of them, whose odd bits are the path bits in question. */
#define TRELLIS_SUBSETS(path) ((path) ^ ((path) << 2 & 0xAAAAAAAAU))

#ifndef __cplusplus
static inline size_t trellis_upper_step(uint32_t bits, size_t quarter) {
    return bits == 3 ? quarter : quarter / 2;
}

static inline uint32_t trellis_upper_shift(uint32_t bits, size_t quarter) {
    return bits == 3 ? 0 : quarter % 2;
}

static inline size_t trellis_path_step(uint32_t bits, size_t quarter) {
    return 2 * (size_t)(bits - 1) + quarter / 2;
}

/* The column that bit `place` of a group's two paths belongs to. */
static inline uint32_t trellis_column(uint32_t place) {
    return place / TRELLIS_LENGTH * TRELLIS_LENGTH + place % 2 * QUARTER_SIZE + place % 8 / 2 * LANE_BYTES +
           place % TRELLIS_LENGTH / 8;
}
#endif

#endif
