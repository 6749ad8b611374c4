/* From codes of a byte each to a stored tile. */
#include <string.h>

#include "container/trellis.h"
#include "convert/quantize/tile.h"

enum { RUNS = GROUP_SIZE / LANE_BYTES, QUARTER_RUNS = RUNS / QUARTERS };

/* Packs `width` bits of every code, from bit `shift` up, into a plane at `steps`. */
static inline void pack_plane(const uint32_t *const runs[RUNS], uint32_t width, uint32_t shift,
                              uint8_t *steps) {
    uint32_t mask = ((1u << width) - 1) * 0x01010101u, runs_per_step = 8 / width;
    for (size_t run = 0; run < RUNS; run += runs_per_step) {
        uint32_t step[TILE_ROWS] = {0};
        for (uint32_t field = 0; field < runs_per_step; field++)
            for (size_t row = 0; row < TILE_ROWS; row++)
                step[row] |= (runs[run + field][row] >> shift & mask) << field * width;
        memcpy(steps, step, sizeof step);
        steps += sizeof step;
    }
}

/* One bit of each of a half's codes, in the order of its path. */
static uint32_t gather_bits(const uint32_t *const *runs, size_t row, uint32_t bit) {
    uint32_t bits = 0;
    for (uint32_t run = 0; run < 2 * QUARTER_RUNS; run++)
        bits |= (runs[run][row] >> bit & 0x01010101) << (run % QUARTER_RUNS * 2 + run / QUARTER_RUNS);
    return bits;
}

/* The codes are indexes of levels that follow a path, so bit 1 of each is path[n] ^ path[n - 2]. */
static void pack_trellis(const uint32_t *const runs[RUNS], uint32_t bits, uint8_t *out) {
    if (bits == 3)
        pack_plane(runs, 2, 2, out);
    for (size_t quarter = 0; quarter < QUARTERS; quarter += 2) {
        uint32_t uppers[TILE_ROWS], paths[TILE_ROWS];
        for (size_t row = 0; row < TILE_ROWS; row++) {
            uppers[row] = gather_bits(runs + quarter * QUARTER_RUNS, row, 2);
            paths[row] = gather_bits(runs + quarter * QUARTER_RUNS, row, 1);
            for (uint32_t distance = 2; distance < TRELLIS_LENGTH; distance *= 2)
                paths[row] ^= paths[row] << distance;
        }
        if (bits == 2)
            memcpy(out + trellis_upper_step(bits, quarter) * STEP_BYTES, uppers, sizeof uppers);
        memcpy(out + trellis_path_step(bits, quarter) * STEP_BYTES, paths, sizeof paths);
    }
}

static void pack_codes(weight_type type, const uint32_t *const runs[RUNS], uint8_t *out) {
    uint32_t bits = WEIGHT_FORMATS[type].bits;
    if (weight_is_trellis(type)) {
        pack_trellis(runs, bits, out);
        return;
    }
#pragma GCC unroll 4
    for (uint32_t width = 8; width; width /= 2)
        if (bits & width)
            pack_plane(runs, width, plane_shift(bits, width),
                       out + CODE_BYTES((size_t)plane_shift(bits, width)));
}

uint8_t *pack_tile(weight_type type, const loose_tile *parts, uint8_t *out) {
    const weight_format *format = &WEIGHT_FORMATS[type];
    const uint32_t *runs[RUNS];
    for (size_t run = 0, part_runs = RUNS / format->parts; run < RUNS; run++)
        runs[run] = parts[run / part_runs].lanes[run % part_runs];
    pack_codes(type, runs, out);
    for (size_t part = 0; part < format->parts; part++) {
        memcpy(out + format->scales_offset + part * sizeof parts->scales, parts[part].scales,
               sizeof parts->scales);
        if (format->zero_steps)
            memcpy(out + format->zeros_offset + part * sizeof parts->zeros, parts[part].zeros,
                   sizeof parts->zeros);
    }
    return out + format->block_bytes;
}
