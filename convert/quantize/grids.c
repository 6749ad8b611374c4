/* What the quantizer's search tries for each type, and which of its kernels run. */
#include "convert/quantize/tile.h"

/* The ranges that the search tries. They were chosen greedily on Gaussian and Student-t weights: each is the
 * one that lowered the error most. */
static const range_trim Q6_TRIMS[] = {{0, 0},          {0.25f, -0.75f}, {0.25f, 0},
                                      {-0.25f, 0.25f}, {0.5f, -0.25f},  {0, 0.25f}};
static const range_trim Q4_TRIMS[] = {
    {0, 0},        {0, 0.5f},  {0.5f, 0},  {0.5f, 0.5f}, {0.75f, 0},     {0.25f, 0.5f},
    {0.5f, 0.25f}, {0, 0.75f}, {0.25f, 0}, {0, 0.25f},   {0.5f, -0.25f}, {0.25f, 0.25f},
};
static const range_trim Q2_TRIMS[] = {
    {0, 0},         {0.5f, 0.5f},   {0.75f, 0.375f}, {0.375f, 0.75f},
    {0.5f, 0.625f}, {0.625f, 0.5f}, {0.875f, 0.25f}, {0.25f, 0.875f},
};

// clang-format off
#define TRIM_ROW(low, a, b, c, d) {low, a}, {low, b}, {low, c}, {low, d}
#define TRIM_SQUARE(a, b, c, d) \
    {TRIM_ROW(a, a, b, c, d), TRIM_ROW(b, a, b, c, d), TRIM_ROW(c, a, b, c, d), TRIM_ROW(d, a, b, c, d)}
// clang-format on
static const range_trim Q6_THOROUGH[] = TRIM_SQUARE(-0.25f, 0.1f, 0.4f, 0.8f);
static const range_trim Q4_THOROUGH[] = TRIM_SQUARE(0, 0.27f, 0.55f, 0.9f);
static const range_trim Q2_THOROUGH[] = TRIM_SQUARE(0.1f, 0.4f, 0.6f, 0.8f);

/* A negative scale mirrors a trellis, which is as good as a second one. */
#define BOTH_SIGNS(level) (level), -(level)
static const float Q3_STARTS[] = {BOTH_SIGNS(12.4f), BOTH_SIGNS(13.0f), BOTH_SIGNS(13.7f), BOTH_SIGNS(14.4f)};
static const float Q2T_STARTS[] = {BOTH_SIGNS(6.8f), BOTH_SIGNS(7.25f), BOTH_SIGNS(7.7f), BOTH_SIGNS(8.2f)};
/* Every level from 4 up is tried, so weights that are E2M1 already come back as they were. */
static const float E2M1_STARTS[] = {12, 8, 6, 4, 10, 11, 13, 14};
static const float NL_STARTS[] = {-127, -120, -134, -113, -141, 113, 106, 120};

#define TRIMS(list) .trims = (list), .trim_count = COUNT_OF(list)
#define STARTS(list) .starts = (list), .start_count = COUNT_OF(list)

static const struct {
    code_grid quick, thorough; /* the second may be left out */
} GRIDS[] = {
    [WEIGHT_Q6] = {{TRIMS(Q6_TRIMS)}, {TRIMS(Q6_THOROUGH)}},
    [WEIGHT_Q4] = {{TRIMS(Q4_TRIMS)}, {TRIMS(Q4_THOROUGH)}},
    [WEIGHT_Q2] = {{TRIMS(Q2_TRIMS)}, {TRIMS(Q2_THOROUGH)}},
    [WEIGHT_Q3] = {.quick = {STARTS(Q3_STARTS)}},
    [WEIGHT_Q2T] = {.quick = {STARTS(Q2T_STARTS)}},
    [WEIGHT_Q4G32] = {.quick = {TRIMS(Q4_TRIMS)}},
    [WEIGHT_FP4] = {.quick = {STARTS(E2M1_STARTS)}},
    [WEIGHT_NL4] = {.quick = {STARTS(NL_STARTS)}},
    [WEIGHT_FP4G16] = {.quick = {STARTS(E2M1_STARTS)}},
};
_Static_assert(COUNT_OF(GRIDS) == WEIGHT_TYPES, "every weight type needs a grid");

code_grid code_grid_of(weight_type type, bool thorough) {
    const weight_format *format = &WEIGHT_FORMATS[type];
    code_grid grid = thorough && GRIDS[type].thorough.trims ? GRIDS[type].thorough : GRIDS[type].quick;
    grid.part_size = GROUP_SIZE / format->parts;
    grid.top_code = (float)((1 << format->bits) - 1);
    grid.zero_parts = (float)format->zero_steps;
    grid.levels = weight_levels(type);
    grid.is_trellis = weight_is_trellis(type);
    grid.level_count = 1U << (format->bits + grid.is_trellis);
    return grid;
}

const quantize_kernels *usable_quantize_kernels(size_t index) {
#if defined(__x86_64__)
    if (index == 1 && __builtin_cpu_supports("avx2"))
        return &QUANTIZE_AVX2;
    if (index == 2 && __builtin_cpu_supports("avx512f"))
        return &QUANTIZE_AVX512;
#endif
    return index == 0 ? &QUANTIZE_BASELINE : NULL;
}

const quantize_kernels *best_quantize_kernels(void) {
    size_t best = 0;
    while (usable_quantize_kernels(best + 1))
        best++;
    return usable_quantize_kernels(best);
}
