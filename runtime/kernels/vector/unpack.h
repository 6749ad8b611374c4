/* From a tile's stored bytes to the operands of an int8 dot product: four columns of a row in each lane. */
#ifndef RUNTIME_KERNELS_VECTOR_UNPACK_H
#define RUNTIME_KERNELS_VECTOR_UNPACK_H

#include "container/trellis.h"

/* Levels within this much of zero are, once raised by it, no larger than codes of 6 bits. */
enum { NARROW_LEVEL = 32 };

/* Each instruction set says how much larger than the levels the numbers are that it multiplies. A table's
 * levels come out of unpack() with it added; for uniform codes the instruction set sees to that. */
INLINE int code_offset(weight_type type);

INLINE uint32_t bits_of(weight_type type) {
    return WEIGHT_FORMATS[type].bits;
}

INLINE uint32_t parts_of(weight_type type) {
    return WEIGHT_FORMATS[type].parts;
}

INLINE size_t tile_bytes(weight_type type) {
    return WEIGHT_FORMATS[type].block_bytes;
}

INLINE bool spans_byte(weight_type type) {
    return weight_levels(type) ? weight_levels(type)[0] < -NARROW_LEVEL : bits_of(type) == 8;
}

INLINE vbits load_step(const uint8_t *plane, size_t step) {
    vbits codes;
    memcpy(&codes, plane + step * STEP_BYTES, sizeof codes);
    return codes;
}

/* What the plane of this width holds of the columns that unpack() wants, moved to its place in the codes. */
INLINE vbits unpack_plane(const uint8_t *codes, size_t quarter, int field, uint32_t bits, uint32_t width) {
    if (!(bits & width))
        return (vbits){0};
    /* A quarter is width / 2 steps, so half of a step in a plane of one bit. */
    size_t step = width > 1 ? quarter * (width / 2) + field * width / 8 : quarter / 2;
    uint32_t from = width > 1 ? field * width % 8 : quarter % 2 * 4 + field, to = plane_shift(bits, width);
    vbits fields = load_step(codes + CODE_BYTES((size_t)to), step);
    return (from < to ? fields << (to - from) : fields >> (from - to)) &
           (((1U << width) - 1) << to) * 0x01010101U;
}

/* Joins the planes into nibbles first, which serve two fields each. */
INLINE vbits unpack_trellis(const uint8_t *codes, size_t quarter, int field, uint32_t bits) {
    vbits upper = load_step(codes, trellis_upper_step(bits, quarter)) >> trellis_upper_shift(bits, quarter);
    vbits subsets = TRELLIS_SUBSETS(load_step(codes, trellis_path_step(bits, quarter)) << (1 - quarter % 2));
    if (bits == 2) { /* with the top bit of every nibble clear, look_up() needs no mask */
        vbits nibbles = field % 2 ? (subsets >> 2 & 0x33333333U) | (upper & 0x44444444U)
                                  : (subsets & 0x33333333U) | (upper << 2 & 0x44444444U);
        return nibbles >> field / 2 * 4;
    }
    vbits swapped = (upper ^ subsets >> 2) & 0x33333333U;
    vbits nibbles = field % 2 ? upper ^ swapped : subsets ^ swapped << 2;
    return nibbles >> field / 2 * 4 & 0x0f0f0f0fU;
}

INLINE vbits unpack_codes(const uint8_t *codes, size_t quarter, int field, weight_type type) {
    uint32_t bits = bits_of(type);
    if (bits == 8)
        return load_step(codes, 4 * quarter + field);
    if (weight_is_trellis(type))
        return unpack_trellis(codes, quarter, field, bits);
    return unpack_plane(codes, quarter, field, bits, 4) | unpack_plane(codes, quarter, field, bits, 2) |
           unpack_plane(codes, quarter, field, bits, 1);
}

/* Columns 16 * quarter + 4 * field and the next three. `codes` points at the slice's part of step 0. */
INLINE vint unpack(const uint8_t *codes, size_t quarter, int field, weight_type type) {
    vbits unpacked = unpack_codes(codes, quarter, field, type);
    if (!weight_levels(type))
        return (vint)unpacked;
    level_table table;
    UNROLLED_FOR (int i = 0; i < TABLE_LEVELS; i++)
        table[i] = (int8_t)(weight_levels(type)[i] + code_offset(type));
    return look_up(table, unpacked);
}

#endif
