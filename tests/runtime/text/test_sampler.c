#include "runtime/text/sampler.h"

#include <math.h>

#include "base/checked.h"
#include "base/random.h"
#include "tests/support/test.h"

enum { VOCABULARY = 1500, DRAWS = 6000 }; /* several blocks, and a partial one */

static sluice_error error;
static float logits[VOCABULARY + 1];

/* A few likely tokens over a long tail, with many ties. The padding row would win if it were read. */
static int make_logits(void **state) {
    (void)state;
    random_state generator = {7};
    for (size_t id = 0; id < VOCABULARY; id++)
        logits[id] = roundf(random_gaussian(&generator) * 10) / 4;
    logits[3] = -INFINITY;
    logits[VOCABULARY - 1] = 8;
    logits[VOCABULARY] = 1000;
    return 0;
}

static sampler *create(sluice_sampling settings, uint32_t vocabulary) {
    sampler *made = sampler_create(&settings, vocabulary, &error);
    assert_ok(made, &error);
    return made;
}

static int32_t next(sampler *self, const float *row) {
    int32_t token = -1;
    assert_ok(sampler_next(self, row, &token, NULL, &error), &error);
    return token;
}

static int by_rank(const void *left, const void *right) {
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return logits[a] > logits[b] ? -1 : logits[a] < logits[b] ? 1 : a - b;
}

/* The definition, by sorting. */
static void define(sluice_sampling settings, int32_t *ranked, double *probabilities) {
    for (int32_t id = 0; id < VOCABULARY; id++)
        ranked[id] = id;
    qsort(ranked, VOCABULARY, sizeof *ranked, by_rank);
    double total = 0, kept = 0;
    for (size_t rank = 0; rank < VOCABULARY; rank++) {
        double weight = exp((double)(logits[ranked[rank]] - logits[ranked[0]]) / settings.temperature);
        total += probabilities[ranked[rank]] = settings.top_k && rank >= settings.top_k ? 0 : weight;
    }
    for (size_t rank = 0; rank < VOCABULARY; rank++) {
        double *weight = &probabilities[ranked[rank]];
        if ((settings.top_p > 0 && kept >= settings.top_p * total) || *weight < settings.min_p)
            *weight = 0;
        kept += *weight;
    }
    for (size_t id = 0; id < VOCABULARY; id++)
        probabilities[id] /= kept;
}

static void draws_follow_the_definition(void **state) {
    (void)state;
    const sluice_sampling cases[] = {
        {.temperature = 1},
        {.temperature = 0.4F, .top_p = 1},
        {.temperature = 5, .top_k = 1},
        {.temperature = 5, .top_k = 5},
        {.temperature = 9, .top_k = 40},
        {.temperature = 1, .top_k = UINT32_MAX},
        {.temperature = 1, .top_p = 0.6F},
        {.temperature = 1, .top_p = 1e-9F},
        {.temperature = 50, .top_p = 0.05F},
        {.temperature = 2, .min_p = 0.2F},
        {.temperature = 1, .min_p = 1},
        {.temperature = 2, .top_p = 0.1F, .min_p = 0.1F},
        {.temperature = 1.5F, .top_k = 30, .top_p = 0.7F, .min_p = 0.05F},
    };
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        int32_t ranked[VOCABULARY], counts[VOCABULARY] = {0};
        double probabilities[VOCABULARY];
        define(cases[c], ranked, probabilities);
        sampler *self = create(cases[c], VOCABULARY);
        for (int i = 0; i < DRAWS; i++) {
            int32_t token = next(self, logits);
            assert_true(token >= 0 && token < VOCABULARY && probabilities[token] > 0);
            counts[token]++;
        }
        sampler_destroy(self);
        double surplus = 0;
        for (size_t rank = 0; rank < VOCABULARY; rank++) {
            double expected = probabilities[ranked[rank]] * DRAWS, excess = counts[ranked[rank]] - expected;
            surplus += excess;
            if (fabs(excess) > 5 * sqrt(expected) + 3 || fabs(surplus) > 2 * sqrt(DRAWS))
                fail_msg("case %zu, rank %zu: %d draws, not %.1f", c, rank, counts[ranked[rank]], expected);
        }
    }
}

static void a_seed_fixes_the_tokens(void **state) {
    (void)state;
    sampler *first = create((sluice_sampling){.temperature = 1, .seed = 5}, VOCABULARY);
    sampler *same = create((sluice_sampling){.temperature = 1, .seed = 5}, VOCABULARY);
    sampler *other = create((sluice_sampling){.temperature = 1, .seed = 6}, VOCABULARY);
    int differences = 0;
    for (int i = 0; i < 40; i++) {
        int32_t token = next(first, logits);
        assert_int_equal(token, next(same, logits));
        differences += token != next(other, logits);
    }
    assert_true(differences > 20);
    sampler_destroy(first);
    sampler_destroy(same);
    sampler_destroy(other);
}

static void greedy_choices_obey_biases_and_penalties(void **state) {
    (void)state;
    const sluice_logit_bias biases[] = {{0, -INFINITY}, {2, 1}, {2, 1.5F}};
    const struct {
        sluice_sampling settings;
        float row[3];
        int32_t tokens[5];
    } cases[] = {
        {{.temperature = 0}, {1, 2, 2}, {1, 1, 1, 1, 1}},
        {{.temperature = 1e-30F}, {1, 2, 1.999F}, {1, 1, 1, 1, 1}},
        {{.biases = biases, .bias_count = 3}, {9, 2, 0}, {2, 2, 2, 2, 2}},
        {{.repetition_penalty = 2}, {4, 3, 1}, {1, 0, 0, 0, 0}},
        {{.repetition_penalty = 2}, {-1, -1.5F, -1.75F}, {1, 2, 0, 0, 0}},
        {{.presence_penalty = 2}, {4, 3, 1}, {0, 1, 0, 0, 0}},
        {{.frequency_penalty = 1}, {4, 2.5F, 0}, {0, 0, 1, 0, 1}},
    };
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        sampler *self = create(cases[c].settings, 3);
        sampler_add_prompt(self, (const int32_t[]){0, 0, 3, -1}, 4);
        for (size_t i = 0; i < COUNT_OF(cases[c].tokens); i++)
            assert_int_equal(next(self, cases[c].row), cases[c].tokens[i]);
        sampler_destroy(self);
    }
}

static void logprobs_are_the_models_own(void **state) {
    (void)state;
    int32_t ranked[VOCABULARY], token;
    double probabilities[VOCABULARY];
    define((sluice_sampling){.temperature = 1}, ranked, probabilities);
    const sluice_logit_bias bias = {77, 100};
    for (uint32_t top = 0; top <= SLUICE_MAX_TOP_LOGPROBS; top += 5) {
        sampler *self = create((sluice_sampling){.temperature = 0.5F,
                                                 .top_k = 2,
                                                 .biases = &bias,
                                                 .bias_count = 1,
                                                 .logprobs = true,
                                                 .top_logprobs = top},
                               VOCABULARY);
        sluice_logprobs got;
        assert_ok(sampler_next(self, logits, &token, &got, &error), &error);
        assert_int_equal(token, bias.token);
        assert_true(fabs(got.chosen - log(probabilities[token])) < 1e-5);
        assert_int_equal(got.top_count, top);
        for (size_t rank = 0; rank < top; rank++) {
            assert_int_equal(got.top[rank].token, ranked[rank]);
            assert_true(fabs(got.top[rank].logprob - log(probabilities[ranked[rank]])) < 1e-5);
        }
        sampler_destroy(self);
    }
}

static void broken_logits_are_an_error(void **state) {
    (void)state;
    const float rows[][3] = {
        {5, 1, NAN}, {NAN, NAN, NAN}, {0, INFINITY, 0}, {-INFINITY, -INFINITY, -INFINITY}};
    int32_t token;
    for (int temperature = 0; temperature <= 1; temperature++) {
        sampler *self = create((sluice_sampling){.temperature = (float)temperature, .top_k = 1}, 3);
        for (size_t r = 0; r < COUNT_OF(rows); r++)
            assert_fails(sampler_next(self, rows[r], &token, NULL, &error), &error, SLUICE_E_DAMAGED, "NaN");
        sampler_destroy(self);
    }
    sampler *self =
        create((sluice_sampling){.biases = &(sluice_logit_bias){0, -INFINITY}, .bias_count = 1}, 1);
    assert_fails(sampler_next(self, rows[0], &token, NULL, &error), &error, SLUICE_E_ARGUMENT, "every token");
    sampler_destroy(self);
}

static void bad_settings_are_named(void **state) {
    (void)state;
    const struct {
        sluice_sampling settings;
        const char *words;
    } cases[] = {
        {{.temperature = -1}, "temperature"},
        {{.temperature = NAN}, "temperature"},
        {{.top_p = 1.5F}, "top-p"},
        {{.min_p = -0.1F}, "min-p"},
        {{.repetition_penalty = -1}, "repetition"},
        {{.presence_penalty = INFINITY}, "presence"},
        {{.frequency_penalty = 1e30F}, "frequency"},
        {{.top_logprobs = SLUICE_MAX_TOP_LOGPROBS + 1}, "log-probabilities"},
        {{.biases = &(sluice_logit_bias){10, 1}, .bias_count = 1}, "token 10"},
        {{.biases = &(sluice_logit_bias){-1, 1}, .bias_count = 1}, "token -1"},
        {{.biases = &(sluice_logit_bias){2, NAN}, .bias_count = 1}, "bias of token 2"},
    };
    for (size_t c = 0; c < COUNT_OF(cases); c++)
        assert_fails(sampler_create(&cases[c].settings, 10, &error), &error, SLUICE_E_ARGUMENT,
                     cases[c].words);
    assert_fails(sampler_create(&(sluice_sampling){0}, 0, &error), &error, SLUICE_E_ARGUMENT, "vocabulary");
}

static int allocations_left = -1; /* until one fails; never, if negative */

WRAPPER(void *, calloc, size_t count, size_t size) {
    return allocations_left-- == 0 ? NULL : __real_calloc(count, size);
}

/* ---- Lists of the best logits ---- */

enum { WIDE = 70 * LOGIT_RUN - 9, ROWS = 40, FAVORITES = 600 };

/* As in a real model, low ids are likelier, so that penalties meet them again. Every other row has ties. */
static void make_wide_row(float *row, uint64_t number) {
    random_state generator = {number};
    for (size_t id = 0; id < WIDE; id++) {
        row[id] = (float)(random_unit(&generator) * random_unit(&generator) * random_unit(&generator)) *
                      (id < FAVORITES && id % 20 == 0 ? 60 : 20) -
                  (number % 3 ? 0 : 30);
        row[id] = number % 2 ? row[id] : roundf(row[id] * 4) / 4;
    }
}

static int falling(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a < b) - (a > b);
}

static void list_row(const float *row, uint32_t runs, candidate_list *list) {
    float peaks[WIDE / LOGIT_RUN + 1];
    for (size_t id = 0; id < WIDE; id++)
        peaks[id / LOGIT_RUN] = id % LOGIT_RUN ? fmaxf(peaks[id / LOGIT_RUN], row[id]) : row[id];
    qsort(peaks, COUNT_OF(peaks), sizeof *peaks, falling);
    *list = (candidate_list){.floor = peaks[min_u64(runs, COUNT_OF(peaks)) - 1]};
    double sum = 0;
    for (int32_t id = 0; id < WIDE; id++) {
        sum += expf(row[id] - peaks[0]);
        assert_true(list->count < MAX_CANDIDATES);
        if (row[id] >= list->floor)
            list->tokens[list->count++] = (token_logit){row[id], id};
    }
    list->sum = (float)sum;
}

static void assert_same_logprobs(const sluice_logprobs *got, const sluice_logprobs *wanted) {
    assert_true(fabsf(got->chosen - wanted->chosen) < 1e-5F);
    assert_int_equal(got->top_count, wanted->top_count);
    for (uint32_t rank = 0; rank < wanted->top_count; rank++) {
        assert_int_equal(got->top[rank].token, wanted->top[rank].token);
        assert_true(fabsf(got->top[rank].logprob - wanted->top[rank].logprob) < 1e-5F);
    }
}

/* Returns how many lists were enough. They reach `runs`, or with 0, as far as the sampler asks. */
static uint32_t sample_both_ways(sluice_sampling settings, uint32_t runs) {
    static float rows[ROWS][WIDE];
    static int32_t prompt[FAVORITES];
    static candidate_list list;
    if (!prompt[1]) {
        for (size_t i = 0; i < ROWS; i++)
            make_wide_row(rows[i], i);
        for (int32_t i = 0; i < FAVORITES; i++)
            prompt[i] = i * 24;
    }
    sampler *whole = create(settings, WIDE), *listed = create(settings, WIDE);
    sampler_add_prompt(whole, prompt, FAVORITES);
    sampler_add_prompt(listed, prompt, FAVORITES);
    uint32_t settled = 0;
    for (size_t i = 0; i < ROWS; i++) {
        int32_t got, wanted;
        sluice_logprobs ours = {0}, theirs = {0};
        list_row(rows[i], runs ? runs : sampler_wants(listed).runs, &list);
        bool enough = sampler_next_among(listed, &list, &got, &ours);
        assert_ok(sampler_next(whole, rows[i], &wanted, &theirs, &error) &&
                      (enough || sampler_next(listed, rows[i], &got, &ours, &error)),
                  &error);
        assert_int_equal(got, wanted);
        assert_same_logprobs(&ours, &theirs);
        settled += enough;
    }
    sampler_destroy(whole);
    sampler_destroy(listed);
    return settled;
}

static void the_list_that_is_asked_for_is_enough(void **state) {
    (void)state;
    const sluice_logit_bias bans[] = {{20, -INFINITY}, {40, -3}, {9000, -INFINITY}};
    const sluice_sampling cases[] = {
        {0},
        {.top_p = 0.5F, .logprobs = true, .top_logprobs = SLUICE_MAX_TOP_LOGPROBS},
        {.repetition_penalty = 1.3F, .biases = bans, .bias_count = COUNT_OF(bans)},
        {.temperature = 7, .top_k = 40, .top_p = 0.95F, .logprobs = true},
        {.temperature = 6, .top_k = 20, .top_p = 0.8F, .min_p = 0.05F, .presence_penalty = 1.5F},
        {.temperature = 9, .top_k = 5, .frequency_penalty = 2, .logprobs = true, .top_logprobs = 3},
        {.temperature = 1, .min_p = 0.05F, .top_p = 1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(sample_both_ways(cases[i], 0), ROWS);
}

static void a_list_that_falls_short_changes_nothing(void **state) {
    (void)state;
    const sluice_logit_bias lifts[] = {{9001, 12}, {9001, 12}, {5, 4}};
    const struct {
        sluice_sampling settings;
        uint32_t runs;
    } cases[] = {
        {{.biases = lifts, .bias_count = COUNT_OF(lifts), .logprobs = true}, 0},
        {{.repetition_penalty = 0.4F}, 0},
        {{.temperature = 4, .top_k = 2, .presence_penalty = -15}, 0},
        {{.temperature = 9, .top_k = 8, .presence_penalty = 100}, 8},
        {{.temperature = 9, .min_p = 0.15F}, 4},
        {{.logprobs = true, .top_logprobs = 6}, 5},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_in_range(sample_both_ways(cases[i].settings, cases[i].runs), 1, ROWS - 1);
}

static void some_settings_take_only_whole_rows(void **state) {
    (void)state;
    const sluice_sampling cases[] = {{.temperature = 9},
                                     {.temperature = 9, .top_p = 0.5F},
                                     {.temperature = 9, .top_p = 0.5F, .min_p = 0.5F},
                                     {.temperature = 9, .top_k = UINT32_MAX}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(sample_both_ways(cases[i], 30), 0);

    const candidate_list both = {2, -INFINITY, 2, {{0, 0}, {0, 1}}};
    const sluice_logit_bias bans[] = {{0, -INFINITY}, {1, -INFINITY}};
    sampler *masked = create((sluice_sampling){0}, 2),
            *banned = create((sluice_sampling){.biases = bans, .bias_count = 2}, 2);
    int32_t token;
    assert_true(sampler_next_among(masked, &both, &token, NULL));
    sampler_set_mask(masked, &(uint32_t){2});
    assert_false(sampler_next_among(masked, &both, &token, NULL));
    assert_false(sampler_next_among(banned, &both, &token, NULL));
    sampler_destroy(masked);
    sampler_destroy(banned);
}

/* The leak checker judges what the failures leave behind. */
static void any_allocation_may_fail(void **state) {
    (void)state;
    sampler *self = NULL;
    int failures = 0;
    for (;; failures++) {
        allocations_left = failures;
        if ((self = sampler_create(&(sluice_sampling){.temperature = 1, .top_p = 0.9F}, VOCABULARY, &error)))
            break;
        assert_int_equal(error.status, SLUICE_E_MEMORY);
    }
    next(self, logits);
    assert_true(failures > 0 && allocations_left == 0);
    allocations_left = -1;
    sampler_destroy(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_definition),
        cmocka_unit_test(a_seed_fixes_the_tokens),
        cmocka_unit_test(greedy_choices_obey_biases_and_penalties),
        cmocka_unit_test(logprobs_are_the_models_own),
        cmocka_unit_test(broken_logits_are_an_error),
        cmocka_unit_test(bad_settings_are_named),
        cmocka_unit_test(the_list_that_is_asked_for_is_enough),
        cmocka_unit_test(a_list_that_falls_short_changes_nothing),
        cmocka_unit_test(some_settings_take_only_whole_rows),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, make_logits, NULL);
}
