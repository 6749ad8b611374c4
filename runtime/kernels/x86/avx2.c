/* AVX2 with FMA and F16C. Its byte multiplication gives 16-bit sums of two products, and widening those
 * costs as much again, so each weight type widens as late as its range allows. */
#include "runtime/kernels/tables.h"

#ifdef __x86_64__
#define TARGET "avx2,fma,f16c"
#include "runtime/kernels/x86/ymm.h"

#include "runtime/kernels/vector/all.h"

INLINE vint multiply_bytes(vint codes, vint inputs) {
    return (vint)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}

/* Moves the signs of the codes onto the inputs. */
INLINE vint multiply_signed_bytes(vint codes, vint inputs) {
    return multiply_bytes((vint)_mm256_abs_epi8((__m256i)codes),
                          (vint)_mm256_sign_epi8((__m256i)inputs, (__m256i)codes));
}

INLINE vint add_shorts(vint a, vint b) {
    return (vint)_mm256_add_epi16((__m256i)a, (__m256i)b);
}

INLINE vint widen_shorts(vint shorts) {
    return (vint)_mm256_madd_epi16((__m256i)shorts, _mm256_set1_epi16(1));
}

/* Left alone, gcc regroups a chain of integer additions into a tree, which spills every product. */
INLINE vint settled(vint sums) {
    __asm__ volatile("" : "+x"(sums));
    return sums;
}

/* A whole part fits in 16-bit sums if it has uniform codes of up to 4 bits. */
INLINE bool stays_short(weight_type type) {
    return weight_has_zeros(type) && bits_of(type) <= 4;
}

/* For 64 codes of 4 bits, that holds only if they are centered on zero. */
INLINE bool is_centered(weight_type type) {
    return stays_short(type) && bits_of(type) == 4 && parts_of(type) == 1;
}

INLINE int code_offset(weight_type type) {
    return is_centered(type) ? -8 : weight_levels(type) && !spans_byte(type) ? NARROW_LEVEL : 0;
}

INLINE vint start_sums(const input_group *input, weight_type type) {
    return is_centered(type) ? splat_lane(input->centering) : (vint){0};
}

INLINE vint add_octet(vint sums, octet codes, const int8_t *inputs, weight_type type) {
    vint first = splat_lane(inputs), second = splat_lane(inputs + LANE_BYTES);
    if (spans_byte(type)) {
        sums = settled(sums + widen_shorts(multiply_signed_bytes(codes.first, first)));
        return settled(sums + widen_shorts(multiply_signed_bytes(codes.second, second)));
    }
    if (!stays_short(type))
        return settled(sums + widen_shorts(add_shorts(multiply_bytes(codes.first, first),
                                                      multiply_bytes(codes.second, second))));
    sums = settled(add_shorts(sums, multiply_bytes(codes.first, first)));
    return settled(add_shorts(sums, multiply_bytes(codes.second, second)));
}

INLINE vint finish_sums(vint sums, weight_type type) {
    return stays_short(type) ? widen_shorts(sums) : sums;
}

void fill_avx2(cpu_kernels *kernels) {
    fill_all(kernels);
}
#endif
