/* Reading the tiles of quantized weights, as container/weights.h and container/trellis.h lay them out. */
#ifndef CUDA_KERNELS_TILES_CUH
#define CUDA_KERNELS_TILES_CUH

#include "cuda/kernels/common.cuh"

/* ---- Tables of levels ---- */

template <int... LEVELS> struct level_table {
    static constexpr __host__ __device__ uint32_t word(int n) {
        constexpr int all[TABLE_LEVELS] = {LEVELS...};
        uint32_t bytes = 0;
        for (int i = 0; i < 4; i++)
            bytes |= (uint32_t)(all[4 * n + i] & 255) << 8 * i;
        return bytes;
    }
    static constexpr uint32_t A = word(0), B = word(1), C = word(2), D = word(3);

    /* The levels of the four lowest nibbles. One permutation chooses among eight bytes. */
    static METHOD uint32_t four(uint32_t nibbles) {
        uint32_t lower = __byte_perm(A, B, nibbles & 0x7777);
        if constexpr (A == C && B == D)
            return lower;
        else
            return __byte_perm(lower, __byte_perm(C, D, nibbles & 0x7777), 0x3210 | (nibbles >> 1 & 0x4444));
    }

    /* Those of the bytes' low nibbles, and then those of their high ones. */
    static METHOD uint2 look_up(uint32_t nibbles) {
        uint32_t first = four(nibbles), second = four(nibbles >> 16);
        return {__byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531)};
    }
};

template <level_set> struct table_of;
template <> struct table_of<LEVELS_TRELLIS3> : level_table<TRELLIS3_LEVELS> {};
template <> struct table_of<LEVELS_TRELLIS2> : level_table<TRELLIS2_LEVELS> {};
template <> struct table_of<LEVELS_E2M1> : level_table<E2M1_LEVELS> {};
template <> struct table_of<LEVELS_NL> : level_table<NL_LEVELS> {};

/* ---- Codes ----
 *
 * An eighth of a tile is its columns 8 * eighth to 8 * eighth + 7. */

DEVICE uint2 unpack_plane(uint32_t lane, uint32_t bits, uint32_t eighth) {
    uint32_t fields = lane >> 2 * bits * eighth % 8, mask = 0x01010101 * ((1 << bits) - 1);
    return {fields & mask, fields >> bits & mask};
}

/* The mask's bits from the one word, and the rest from the other. */
DEVICE uint32_t blend(uint32_t mask, uint32_t one, uint32_t other) {
    return (one & mask) | (other & ~mask);
}

/* A trellis's indexes in an eighth, packed like codes of 4 bits. Two eighths share all but the last line. */
template <uint32_t BITS> DEVICE uint32_t trellis_nibbles(uint32_t upper, uint32_t path, uint32_t eighth) {
    uint32_t odd_quarter = eighth / 2 % 2;
    upper >>= BITS == 2 ? odd_quarter : 0;
    path <<= 1 - odd_quarter;
    uint32_t lower = path ^ (path << 2 & 0xaaaaaaaa);
    uint32_t even = blend(0x33333333, lower, upper << 2), odd = blend(0x33333333, lower >> 2, upper);
    return eighth % 2 ? blend(0x0f0f0f0f, even >> 4, odd) : blend(0x0f0f0f0f, even, odd << 4);
}

/* A row of QUANTIZED_TYPES. */
template <uint32_t BITS, int ZERO_STEPS, uint32_t PART_COUNT, level_set LEVELS> struct tile_format {
    static constexpr uint32_t PARTS = PART_COUNT, BYTES = TILE_BYTES(BITS, ZERO_STEPS, PARTS);
    static constexpr bool HAS_ZEROS = ZERO_STEPS != 0;
    /* The widths of a code's two planes. The second may be 0. */
    static constexpr uint32_t FIRST_BITS = IS_TRELLIS(LEVELS) ? BITS - 1
                                           : BITS >= 8        ? 8
                                           : BITS >= 4        ? 4
                                           : BITS >= 2        ? 2
                                                              : 1;
    static constexpr uint32_t SECOND_BITS = BITS - FIRST_BITS;
    /* An eighth's codes lie in one or two steps: both of an 8-bit plane, or one of each plane. */
    static constexpr bool HAS_SECOND_STEP = BITS == 8 || SECOND_BITS;

    /* These four are offsets in a tile. */
    static METHOD uint32_t first_step(uint32_t eighth) {
        return STEP_BYTES * (eighth * FIRST_BITS / 4);
    }

    static METHOD uint32_t second_step(uint32_t eighth) {
        return BITS == 8 ? first_step(eighth) + STEP_BYTES
                         : CODE_BYTES(FIRST_BITS) + STEP_BYTES * (eighth * SECOND_BITS / 4);
    }

    static METHOD uint32_t scale_offset(uint32_t part, uint32_t row) {
        return CODE_BYTES(BITS) + (part * TILE_ROWS + row) * sizeof(uint16_t);
    }

    static METHOD uint32_t zero_offset(uint32_t part, uint32_t row) {
        return ZEROS_OFFSET(BITS, PARTS) + part * TILE_ROWS + row;
    }

    /* What a stored zero point adds to the levels. */
    static METHOD float shift_of(uint32_t zero) {
        return (float)(zero & 255) * (-1.0f / (HAS_ZEROS ? ZERO_STEPS : 1));
    }

    /* One row's levels in an eighth, a byte for each, from its lanes of those two steps. */
    static METHOD uint2 decode(uint32_t first, uint32_t second, uint32_t eighth) {
        if constexpr (IS_TRELLIS(LEVELS)) {
            return table_of<LEVELS>::look_up(trellis_nibbles<BITS>(first, second, eighth));
        } else if constexpr (LEVELS != LEVELS_UNIFORM) {
            static_assert(BITS == 4);
            return table_of<LEVELS>::look_up(first);
        } else if constexpr (BITS == 8) {
            static_assert(!HAS_ZEROS, "the codes are signed");
            return {first, second};
        } else {
            static_assert(BITS <= 6, "there are two planes at most");
            uint2 low = unpack_plane(first, FIRST_BITS, eighth),
                  high = unpack_plane(second, SECOND_BITS, eighth);
            return {low.x | high.x << FIRST_BITS, low.y | high.y << FIRST_BITS};
        }
    }
};

/* Calls visit(the type's tile_format), so that each gets code of its own. */
template <class VISIT> DEVICE void with_format(weight_type type, VISIT visit) {
#define VISIT_IF(which, name, bits, zero_steps, parts, levels)                                               \
    if (type == (which))                                                                                     \
        return visit(tile_format<bits, zero_steps, parts, levels>());
    QUANTIZED_TYPES(VISIT_IF)
#undef VISIT_IF
}

/* An integer sum that starts from the bits of this float is the bits of that float plus the sum, within 2^22.
 */
constexpr float FLOAT_BIAS = 0x1.8p23f;
constexpr int FLOAT_BIAS_BITS = 0x4b400000;
/* A product with these sums the other side's bytes. */
constexpr uint32_t FOUR_ONES = 0x01010101;

#endif
