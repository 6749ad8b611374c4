/* Integer dot products by VNNI, at either width. It wants unsigned weights, so signed ones are raised by 128.
 */
#ifndef RUNTIME_KERNELS_X86_VNNI_H
#define RUNTIME_KERNELS_X86_VNNI_H

#include "runtime/kernels/vector/quantized.h"

INLINE vint dpbusd(vint sums, vint codes, vint inputs);

INLINE int code_offset(weight_type type) {
    return weight_has_zeros(type) ? 0 : 128;
}

INLINE vint start_sums(const input_group *input, weight_type type) {
    (void)input, (void)type;
    return (vint){0};
}

INLINE vint add_octet(vint sums, octet codes, const int8_t *inputs, weight_type type) {
    int32_t raise = bits_of(type) == 8 ? ~0x7f7f7f7f : 0;
    sums = dpbusd(sums, codes.first ^ raise, splat_lane(inputs));
    return dpbusd(sums, codes.second ^ raise, splat_lane(inputs + LANE_BYTES));
}

INLINE vint finish_sums(vint sums, weight_type type) {
    (void)type;
    return sums;
}

#endif
