/* The lengths of drafts, against a search of every choice. */
#include "tests/support/test.h"

#include "base/random.h"
#include "runtime/text/draft_plan.h"

enum { OFFERS = 3, LONGEST = 6 };

static double rate_of(const draft_offer *offers, const uint32_t *lengths, draft_setting setting) {
    double tokens = setting.rows;
    uint32_t rows = setting.rows;
    for (size_t i = 0; i < OFFERS; i++) {
        double chance = 1;
        for (uint32_t j = 0; j < lengths[i]; j++, rows++)
            tokens += chance *= offers[i].chances[j];
    }
    return rows <= setting.row_limit ? tokens / (pass_cost(setting.costs, rows) + setting.overhead) : 0;
}

static double best_rate(const draft_offer *offers, draft_setting setting) {
    double best = 0;
    for (uint32_t a = 0; a <= offers[0].count; a++)
        for (uint32_t b = 0; b <= offers[1].count; b++)
            for (uint32_t c = 0; c <= offers[2].count; c++)
                best = fmax(best, rate_of(offers, (uint32_t[]){a, b, c}, setting));
    return best;
}

static void the_plan_is_the_best_unless_that_barely_pays(void **state) {
    (void)state;
    random_state generator = {1};
    uint32_t drafting = 0, trials = 500;
    for (uint32_t trial = 0; trial < trials; trial++) {
        pass_costs costs = pass_costs_assume(trial % 3);
        draft_setting setting = {&costs, OFFERS + trial % 5, 8 + trial % 17, trial % 2 * 0.2};
        draft_offer offers[OFFERS] = {0};
        for (draft_offer *offer = offers; offer < offers + OFFERS; offer++)
            for (size_t left = random_below(&generator, LONGEST + 1); left; left--)
                offer->chances[offer->count++] = (float)sqrt(random_unit(&generator));
        double rate = plan_drafts(offers, OFFERS, setting), best = best_rate(offers, setting);
        double plain = rate_of(offers, (uint32_t[OFFERS]){0}, setting);
        uint32_t lengths[] = {offers[0].chosen, offers[1].chosen, offers[2].chosen};
        assert_true(fabs(rate - rate_of(offers, lengths, setting)) < 1e-9);
        assert_true(fabs(rate - (best > 1.08 * plain ? best : plain)) < 1e-9);
        drafting += rate > plain + 1e-9;
    }
    assert_in_range(drafting, trials / 5, trials * 4 / 5);
}

static void a_guess_that_is_owed_is_checked_first_if_there_is_room(void **state) {
    (void)state;
    pass_costs costs = pass_costs_assume(COSTS_STREAMED);
    draft_offer offers[] = {{2, {1, 1}, .least = 0}, {2, {0.01F, 0.01F}, .least = 1}};
    for (uint32_t room = 0; room <= 4; room++) {
        plan_drafts(offers, 2, (draft_setting){&costs, 2, 2 + room, 0});
        assert_int_equal(offers[1].chosen, room > 0);
        assert_int_equal(offers[0].chosen, min_u64(saturating_sub(room, 1), 2));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_plan_is_the_best_unless_that_barely_pays),
        cmocka_unit_test(a_guess_that_is_owed_is_checked_first_if_there_is_room),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
