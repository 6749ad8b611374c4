/* The best logits of a row, against sorting. */
#include "tests/cuda/steps/rig.h"

typedef enum { ROW_RANDOM, ROW_CLUSTERED, ROW_NEGATIVE, ROW_TIED, ROW_FLAT, ROW_KINDS } row_kind;

static float make_logit(row_kind kind, uint32_t id) {
    float logit = random_float(3) + random_float(3) + random_float(3);
    return kind == ROW_CLUSTERED  ? logit + (id < 2 * LOGIT_RUN ? 3.F : 0.F)
           : kind == ROW_NEGATIVE ? logit - 200
           : kind == ROW_TIED     ? roundf(logit) - 7
           : kind == ROW_FLAT     ? 0
                                  : logit;
}

/* The padding would win if it counted. */
static candidates_step random_step(uint32_t rows, uint32_t vocab, candidate_request wanted) {
    float *logits = new_floats((size_t)rows * vocab);
    for (uint32_t row = 0; row < rows; row++)
        for (uint32_t id = 0; id < vocab; id++)
            BEFORE(logits)[row * vocab + id] = id < wanted.choices ? make_logit(row % ROW_KINDS, id) : 500;
    return (candidates_step){logits, vocab, wanted, new_bytes(rows * sizeof(candidate_list))};
}

static int falling(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a < b) - (a > b);
}

static void check_list(const float *logits, candidate_request wanted, const candidate_list *place) {
    uint32_t runs = (uint32_t)ceil_div(wanted.choices, LOGIT_RUN), count = 0;
    float *peaks = temporary(runs, sizeof *peaks);
    for (uint32_t first = 0; first < wanted.choices; first += LOGIT_RUN)
        peaks[first / LOGIT_RUN] = rig.plain.max(logits + first, min_u64(LOGIT_RUN, wanted.choices - first));
    qsort(peaks, runs, sizeof *peaks, falling);
    float floor = wanted.choices <= MAX_CANDIDATES ? -INFINITY : peaks[min_u64(wanted.runs, runs) - 1];

    const candidate_list *list = AFTER(place);
    double sum = 0;
    for (uint32_t id = 0; id < wanted.choices; id++) {
        sum += exp((double)logits[id] - peaks[0]);
        if (logits[id] >= floor && count++ < MAX_CANDIDATES)
            expect(list->tokens[count - 1].id == (int32_t)id && list->tokens[count - 1].logit == logits[id],
                   "a candidate is right");
    }
    expect(list->floor == floor && list->count == count, "the floor and the count are right");
    expect_float(&place->sum, sum, 16 * FLT_EPSILON * sum);
    accept_change(place,
                  offsetof(candidate_list, tokens) + min_u64(count, MAX_CANDIDATES) * sizeof *list->tokens);
}

static void check_candidates(uint32_t rows, uint32_t vocab, candidate_request wanted) {
    begin_case("%u rows of %u logits, with %u choices and %u runs", rows, vocab, wanted.choices, wanted.runs);
    candidates_step step = random_step(rows, vocab, wanted);
    run_step((gpu_step){STEP_CANDIDATES, rows, .candidates = step});
    for (size_t row = 0; row < rows; row++)
        check_list(BEFORE(step.logits) + row * vocab, wanted, step.lists + row);
    end_case();
}

/* Each row but the last has one, among the choices or in the padding. */
static void check_wild_logits(void) {
    enum { VOCAB = 1800, CHOICES = 1300 };
    static const float WILD[] = {NAN, INFINITY, -INFINITY, MAX_SANE_LOGIT, -1e30F};
    static const uint32_t IDS[] = {0, CHOICES, VOCAB - 1};
    uint32_t rows = COUNT_OF(WILD) * COUNT_OF(IDS);
    begin_case("logits that are not finite, or huge");
    candidates_step step = random_step(rows + 1, VOCAB, (candidate_request){CHOICES, 3});
    for (uint32_t row = 0; row < rows; row++)
        ((float *)BEFORE(step.logits))[row * VOCAB + IDS[row % COUNT_OF(IDS)]] = WILD[row / COUNT_OF(IDS)];
    run_step((gpu_step){STEP_CANDIDATES, rows + 1, .candidates = step});
    for (uint32_t row = 0; row < rows; row++)
        expect(isnan(AFTER(step.lists)[row].sum), "the sum is NaN");
    accept_change(step.lists, rows * sizeof *step.lists);
    check_list(BEFORE(step.logits) + (size_t)rows * VOCAB, step.wanted, step.lists + rows);
    end_case();
}

void test_candidates(void **state) {
    (void)state;
    check_candidates(1, 1, (candidate_request){1, 1});
    check_candidates(ROW_KINDS, 1100, (candidate_request){MAX_CANDIDATES, 2});
    check_candidates(ROW_KINDS, 1100, (candidate_request){MAX_CANDIDATES + 1, 40});
    check_candidates(16, 3001, (candidate_request){3001, 1});
    check_candidates(ROW_KINDS, 20000, (candidate_request){19000, 36});
    check_candidates(2, 151936, (candidate_request){151669, 56});
    check_candidates(1, 270000, (candidate_request){270000, 80}); /* more runs than a block has threads */
    check_wild_logits();
}
