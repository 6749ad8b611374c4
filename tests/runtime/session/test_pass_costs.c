/* Learning the costs of passes on a made-up machine. */
#include "tests/support/test.h"

#include "base/random.h"
#include "runtime/session/pass_costs.h"

static random_state generator = {1};

static double true_cost(uint32_t rows, double per_row) {
    return 1 + per_row * (rows - 1);
}

/* The machine's speed swings by a factor of three, each pass varies by a tenth, and one in twenty is held up.
 * Sizes come in runs, as they do when a reply copies for a while. */
static void run_passes(pass_costs *costs, double per_row, int count) {
    uint32_t rows = 1;
    for (int i = 0; i < count; i++) {
        rows =
            i % 4 ? rows : 1 + (uint32_t)random_below(&generator, 2) * (uint32_t)random_below(&generator, 17);
        double speed = 2 + sin(i / 60.0), delay = random_below(&generator, 20) ? 1 : 10;
        double noise = exp(0.1 * random_gaussian(&generator));
        pass_costs_learn(costs, rows, 0.01 * true_cost(rows, per_row) * noise * delay / speed);
    }
}

static void assert_learned(const pass_costs *costs, double per_row) {
    for (uint32_t rows = 2; rows <= 16; rows++) {
        double ratio = pass_cost(costs, rows) / true_cost(rows, per_row);
        if (ratio < 0.8 || ratio > 1.25)
            fail_msg("at %g a row, %u rows are taken for %g times their cost", per_row, rows, ratio);
    }
}

static void costs_are_learned_through_drift_and_interruptions(void **state) {
    (void)state;
    static const double per_row[] = {0.02, 0.3, 0.95};
    for (cost_tier tier = COSTS_RESIDENT; tier <= COSTS_GPU; tier++) {
        for (size_t i = 0; i < COUNT_OF(per_row); i++) {
            pass_costs costs = pass_costs_assume(tier);
            run_passes(&costs, per_row[i], 400);
            assert_learned(&costs, per_row[i]);
        }
    }
}

static void a_slower_machine_is_not_taken_for_dearer_rows(void **state) {
    (void)state;
    pass_costs costs = pass_costs_assume(COSTS_RESIDENT);
    double before = pass_cost(&costs, 8);
    for (int i = 0; i < 300; i++)
        pass_costs_learn(&costs, 1, 0.01 + 0.0001 * i);
    assert_true(fabs(pass_cost(&costs, 8) / before - 1) < 0.01);
    assert_true(fabs(pass_costs_unit(&costs) / 0.04 - 1) < 0.05);
}

static void sizes_that_were_given_up_get_another_try(void **state) {
    (void)state;
    pass_costs costs = pass_costs_assume(COSTS_RESIDENT);
    run_passes(&costs, 1.2, 400);
    assert_true(pass_cost(&costs, 8) > 8);
    for (int i = 0; i < 3000; i++)
        pass_costs_learn(&costs, 1, 0.01);
    assert_true(pass_cost(&costs, 8) < 6);
    run_passes(&costs, 0.1, 400);
    assert_learned(&costs, 0.1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(costs_are_learned_through_drift_and_interruptions),
        cmocka_unit_test(a_slower_machine_is_not_taken_for_dearer_rows),
        cmocka_unit_test(sizes_that_were_given_up_get_another_try),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
