#include "tools/plan_types.h"

#include <stdio.h>

#include "base/json.h"
#include "base/size.h"

/* KL divergence on Granite with an 8-bit trunk, from docs/quality.md; 0 where it has not been measured. */
static const struct {
    const char *name;
    double plain, calibrated;
} TYPES[] = {
    // clang-format off
    {"q8", 0.003, 0},
    {"q6", 0.006, 0},
    {"q4", 0.043, 0.030},
    {"q3", 0.150, 0.088},
    {"q2.5", 0.505, 0.305},
    // clang-format on
};

_Static_assert(COUNT_OF(TYPES) <= MAX_COMPARED_TYPES, "every type needs room");

/* ---- Planning ---- */

bool compare_types(const sluice_outline *summary, sluice_options options, const sluice_plan *usual,
                   const sluice_gpu_plan *gpu, type_comparison *compared, sluice_error *error) {
    *compared = (type_comparison){.count = usual->slabs ? COUNT_OF(TYPES) : 0};
    options.monitor = (sluice_monitor){0}; /* its notes have been given */
    if (!gpu->layers)
        options.gpu = "off";
    sluice_rates rates = usual->rates;
    for (size_t i = 0; i < compared->count; i++) {
        sluice_outline *other = sluice_outline_with_experts(summary, TYPES[i].name, error);
        if (!other)
            return false;
        sluice_error refusal;
        sluice_plan *plan = &compared->plans[i];
        compared->is_planned[i] = sluice_plan_with_gpu(other, &options, rates, gpu->memory_rate, plan,
                                                       &(sluice_gpu_plan){0}, &refusal);
        if (compared->is_planned[i])
            rates = plan->rates; /* it may be the first to need the drive's */
        else
            *plan = (sluice_plan){.model_bytes = sluice_outline_bytes(other)};
        sluice_outline_close(other);
    }
    return true;
}

/* ---- Showing ---- */

static void print_figure(bool is_known, int width, int decimals, double value, const char *unit) {
    char text[32] = "-";
    if (is_known)
        snprintf(text, sizeof text, "%.*f%s", decimals, value, unit);
    cli_print("%*s", width, text);
}

void print_types(const type_comparison *compared) {
    if (!compared->count)
        return;
    cli_print("\nWith this trunk, and other experts     KL divergence on Granite\n"
              "  type        size   hits  tokens/s       plain  calibrated\n");
    for (size_t i = 0; i < compared->count; i++) {
        const sluice_plan *plan = &compared->plans[i];
        cli_print("  %-5s %10s", TYPES[i].name, size_format(plan->model_bytes).text);
        print_figure(compared->is_planned[i], 7, 0, 100 * plan->hit_rate, "%");
        print_figure(compared->is_planned[i], 10, plan->tokens_per_second < 1 ? 2 : 1,
                     plan->tokens_per_second, "");
        print_figure(TYPES[i].plain > 0, 12, 3, TYPES[i].plain, "");
        print_figure(TYPES[i].calibrated > 0, 12, 3, TYPES[i].calibrated, "");
        cli_print("\n");
    }
}

static json_t *figure_json(bool is_known, double value) {
    return is_known ? json_real(value) : json_null();
}

json_t *types_json(const type_comparison *compared) {
    json_t *list = json_array();
    for (size_t i = 0; i < compared->count; i++) {
        const sluice_plan *plan = &compared->plans[i];
        bool is_planned = compared->is_planned[i];
        list = json_with_item(
            list,
            json_pack("{ss sI so so so so}", "experts", TYPES[i].name, "model_bytes",
                      (json_int_t)plan->model_bytes, "hit_rate", figure_json(is_planned, plan->hit_rate),
                      "decode_tps", figure_json(is_planned, plan->tokens_per_second), "granite_divergence",
                      figure_json(TYPES[i].plain > 0, TYPES[i].plain), "granite_divergence_calibrated",
                      figure_json(TYPES[i].calibrated > 0, TYPES[i].calibrated)));
    }
    return list;
}
