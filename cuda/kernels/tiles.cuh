/* Reading the tiles of quantized weights, as container/weights.h lays them out. */
#ifndef CUDA_KERNELS_TILES_CUH
#define CUDA_KERNELS_TILES_CUH

#include "cuda/kernels/common.cuh"

struct tile_format {
    uint32_t bits; /* 0 for a type that has no tiles */
    uint32_t bytes, scales, zeros;
    int zero_steps; /* to a code; 1 without zero points */
    bool has_zeros;
};

DEVICE tile_format format_with(uint32_t bits, int zero_steps) {
    return {bits,
            TILE_BYTES(bits, zero_steps, 1),
            CODE_BYTES(bits),
            ZEROS_OFFSET(bits, 1),
            zero_steps ? zero_steps : 1,
            zero_steps != 0};
}

DEVICE tile_format format_of(weight_type type) {
#define FORMAT_IF(which, name, bits, zero_steps, ...) type == (which) ? format_with(bits, zero_steps):
    return QUANTIZED_TYPES(FORMAT_IF) tile_format{};
#undef FORMAT_IF
}

template <weight_type WHICH> struct type_constant { static constexpr weight_type TYPE = WHICH; };

/* Calls visit(a type_constant), so that each quantized type gets code of its own. */
template <class VISIT> DEVICE void with_constant_type(weight_type type, VISIT visit) {
#define VISIT_IF(which, name, bits, zero_steps, ...)                                                         \
    if (type == (which))                                                                                     \
        return visit(type_constant<which>());
    QUANTIZED_TYPES(VISIT_IF)
#undef VISIT_IF
}

/* The widths of a code's two planes. The high one may be 0. */
DEVICE uint32_t low_bits(weight_type type) {
    uint32_t bits = format_of(type).bits;
    return bits >= 8 ? 8 : bits >= 4 ? 4 : bits >= 2 ? 2 : 1;
}

DEVICE uint32_t high_bits(weight_type type) {
    return format_of(type).bits - low_bits(type);
}

/* An eighth of a tile is its columns 8 * eighth to 8 * eighth + 7. Their codes lie in one or two steps: both
 * of an 8-bit plane, or one of each plane. */
DEVICE uint32_t first_step(weight_type type, uint32_t eighth) {
    return STEP_BYTES * (eighth * low_bits(type) / 4);
}

DEVICE bool has_second_step(weight_type type) {
    return low_bits(type) == 8 || high_bits(type);
}

DEVICE uint32_t second_step(weight_type type, uint32_t eighth) {
    return low_bits(type) == 8 ? first_step(type, eighth) + STEP_BYTES
                               : CODE_BYTES(low_bits(type)) + STEP_BYTES * (eighth * high_bits(type) / 4);
}

DEVICE uint2 unpack_plane(uint32_t lane, uint32_t bits, uint32_t eighth) {
    uint32_t fields = lane >> 2 * bits * eighth % 8, mask = 0x01010101 * ((1 << bits) - 1);
    return {fields & mask, fields >> bits & mask};
}

/* One row's codes in an eighth, a byte for each, from its lanes of those two steps. */
DEVICE uint2 decode_lane(weight_type type, uint32_t first, uint32_t second, uint32_t eighth) {
    if (low_bits(type) == 8)
        return {first, second};
    uint2 low = unpack_plane(first, low_bits(type), eighth);
    uint2 high = unpack_plane(second, high_bits(type), eighth);
    return {low.x | high.x << low_bits(type), low.y | high.y << low_bits(type)};
}

/* An integer sum that starts from the bits of this float is the bits of that float plus the sum, within 2^22.
 */
constexpr float FLOAT_BIAS = 0x1.8p23f;
constexpr int FLOAT_BIAS_BITS = 0x4b400000;

#endif
