/* The vocabulary is only ever swept by vector kernels. The filters work on the few tokens above a
 * threshold, and partition them without sorting. So a list of a row's best logits serves as well as the row,
 * as long as no token outside the list could reach that threshold. */
#include "runtime/text/sampler.h"

#include "base/checked.h"
#include "base/error.h"
#include "base/random.h"
#include "runtime/kernels/kernels.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = LOGIT_RUN }; /* a block of tokens is skipped if its maximum or sum rules it out */

/* The runs that a list is asked to reach: see sampler_wants. With more, its tokens would seldom fit. */
enum { MAX_WANTED_RUNS = 128, MIN_P_RUNS = 32, SPARE_RUNS = 16 };

#define GREEDY_BELOW 1e-6F /* at lower temperatures, scaled logits could overflow */
#define MAX_BIAS 1e9F

typedef token_logit candidate;

typedef struct {
    uint32_t in_answer;
    bool listed; /* in `seen` */
} usage;

struct sampler {
    sluice_sampling settings;
    cpu_kernels kernels;
    random_state random;
    size_t vocabulary, blocks, seen_count;
    sluice_logit_bias *biases;
    const uint32_t *allowed; /* a bit for each id, or NULL */
    usage *usages;           /* [vocabulary] */
    int32_t *seen;           /* [vocabulary]; the distinct ids of the prompt and the answer */
    float *adjusted;         /* [vocabulary]; logits after bias and penalties */
    candidate *candidates;   /* [vocabulary] */

    /* What weigh() found. */
    const float *logits;
    float *weights;                   /* [vocabulary]; probabilities, times `total` */
    float *block_maxima, *block_sums; /* [blocks]; of logits, and of weights */
    float best;
    double total;

    /* What weigh_list() found. It fills only the listed tokens' weights, and no block sums. */
    const candidate_list *list; /* NULL for a whole row */
    float ceiling;              /* no token outside the list has a higher logit */
    bool fell_short;            /* gather() may have missed such a token */
};

bool sluice_sampling_check(const sluice_sampling *sampling, uint32_t vocabulary, sluice_error *error) {
    const struct {
        const char *name;
        float value, low, high;
    } ranges[] = {
        {"the temperature", sampling->temperature, 0, 1000},
        {"top-p", sampling->top_p, 0, 1},
        {"min-p", sampling->min_p, 0, 1},
        {"the repetition penalty", sampling->repetition_penalty, 0.001F, 1000},
        {"the presence penalty", sampling->presence_penalty, -100, 100},
        {"the frequency penalty", sampling->frequency_penalty, -100, 100},
        {"the number of top log-probabilities", (float)sampling->top_logprobs, 0, SLUICE_MAX_TOP_LOGPROBS},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        float value = ranges[i].value;
        if (value != 0 && !(value >= ranges[i].low && value <= ranges[i].high))
            return fail(error, SLUICE_E_ARGUMENT, "%s is %g; choose a value from %g to %g", ranges[i].name,
                        value, ranges[i].low, ranges[i].high);
    }
    if (vocabulary == 0 || vocabulary > INT32_MAX)
        return fail(error, SLUICE_E_ARGUMENT, "cannot sample from a vocabulary of %u tokens", vocabulary);
    for (size_t i = 0; i < sampling->bias_count; i++) {
        sluice_logit_bias entry = sampling->biases[i];
        if ((uint32_t)entry.token >= vocabulary)
            return fail(error, SLUICE_E_ARGUMENT, "a logit bias names token %d; this model's ids are 0 to %u",
                        entry.token, vocabulary - 1);
        if (!(entry.bias <= MAX_BIAS))
            return fail(error, SLUICE_E_ARGUMENT,
                        "the logit bias of token %d is %g; choose a number up to %g", entry.token, entry.bias,
                        MAX_BIAS);
    }
    return true;
}

static bool allocate(sampler *self) {
    self->biases = calloc(self->settings.bias_count + 1, sizeof *self->biases);
    self->usages = calloc(self->vocabulary, sizeof *self->usages);
    self->seen = calloc(self->vocabulary, sizeof *self->seen);
    self->adjusted = calloc(self->vocabulary, sizeof *self->adjusted);
    self->candidates = calloc(self->vocabulary, sizeof *self->candidates);
    self->weights = calloc(self->vocabulary, sizeof *self->weights);
    self->block_maxima = calloc(self->blocks, sizeof *self->block_maxima);
    self->block_sums = calloc(self->blocks, sizeof *self->block_sums);
    return self->biases && self->usages && self->seen && self->adjusted && self->candidates &&
           self->weights && self->block_maxima && self->block_sums;
}

sampler *sampler_create(const sluice_sampling *settings, uint32_t vocabulary, sluice_error *error) {
    sampler start = {.settings = *settings, .vocabulary = vocabulary, .blocks = ceil_div(vocabulary, BLOCK)};
    if (!sluice_sampling_check(settings, vocabulary, error) ||
        !cpu_kernels_select(NULL, &start.kernels, error))
        return NULL;
    sampler *self = malloc(sizeof *self);
    if (self)
        *self = start;
    if (!self || !allocate(self)) {
        sampler_destroy(self);
        (void)fail_memory(error);
        return NULL;
    }
    for (size_t i = 0; i < settings->bias_count; i++)
        self->biases[i] = settings->biases[i];
    self->settings.biases = self->biases;
    self->random = (random_state){settings->seed};
    return self;
}

void sampler_destroy(sampler *self) {
    if (!self)
        return;
    free(self->biases);
    free(self->usages);
    free(self->seen);
    free(self->adjusted);
    free(self->candidates);
    free(self->weights);
    free(self->block_maxima);
    free(self->block_sums);
    free(self);
}

static void mark_seen(sampler *self, int32_t id) {
    if (!self->usages[id].listed)
        self->seen[self->seen_count++] = id;
    self->usages[id].listed = true;
}

void sampler_add_prompt(sampler *self, const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++)
        if ((size_t)ids[i] < self->vocabulary)
            mark_seen(self, ids[i]);
}

void sampler_set_mask(sampler *self, const uint32_t *allowed) {
    self->allowed = allowed;
}

/* Most words of a mask allow all their tokens, or none. */
static void apply_mask(sampler *self) {
    for (size_t first = 0; first < self->vocabulary; first += 32) {
        uint32_t word = self->allowed[first / 32];
        float *logits = self->adjusted + first;
        if (word == 0 && first + 32 <= self->vocabulary) {
            for (size_t i = 0; i < 32; i++)
                logits[i] = -INFINITY;
            continue;
        }
        for (word = ~word; word && first + (size_t)__builtin_ctz(word) < self->vocabulary; word &= word - 1)
            logits[__builtin_ctz(word)] = -INFINITY;
    }
}

static float repetition_penalty(const sluice_sampling *settings) {
    return settings->repetition_penalty == 0 ? 1 : settings->repetition_penalty;
}

static bool changes_logits(const sluice_sampling *settings) {
    return settings->bias_count || repetition_penalty(settings) != 1 || settings->presence_penalty ||
           settings->frequency_penalty;
}

/* A higher logit never comes out lower than a lower one would. */
static void apply_biases_and_penalties(sampler *self) {
    const sluice_sampling *settings = &self->settings;
    float repetition = repetition_penalty(settings);
    for (size_t i = 0; i < settings->bias_count; i++)
        self->adjusted[settings->biases[i].token] += settings->biases[i].bias;
    for (size_t i = 0; i < self->seen_count; i++) {
        float *logit = &self->adjusted[self->seen[i]];
        uint32_t uses = self->usages[self->seen[i]].in_answer;
        *logit = *logit > 0 ? *logit / repetition : *logit * repetition;
        if (uses)
            *logit -= settings->presence_penalty + settings->frequency_penalty * (float)uses;
    }
}

/* Applies the mask, the biases and the penalties, to a copy if there are any. */
static const float *adjust(sampler *self, const float *logits) {
    if (!self->allowed && !changes_logits(&self->settings))
        return logits;
    memcpy(self->adjusted, logits, self->vocabulary * sizeof *logits);
    if (self->allowed)
        apply_mask(self);
    apply_biases_and_penalties(self);
    return self->adjusted;
}

static size_t block_size(const sampler *self, size_t block) {
    return min_u64(BLOCK, self->vocabulary - block * BLOCK);
}

/* A softmax that leaves out the division. The total is NaN unless the logits make a distribution. */
static void weigh(sampler *self, const float *logits, float temperature) {
    const cpu_kernels *kernels = &self->kernels;
    for (size_t b = 0; b < self->blocks; b++)
        self->block_maxima[b] = kernels->max(logits + b * BLOCK, block_size(self, b));
    self->logits = logits;
    self->list = NULL;
    self->best = kernels->max(self->block_maxima, self->blocks);
    self->total = 0;
    float coldness = 1 / temperature;
    for (size_t b = 0; b < self->blocks; b++) {
        float *weights = self->weights + b * BLOCK;
        kernels->scale(weights, logits + b * BLOCK, coldness, block_size(self, b));
        self->block_sums[b] = kernels->exp_sum(weights, block_size(self, b), self->best * coldness);
        self->total += self->block_sums[b];
    }
}

static size_t gather_listed(sampler *self, float floor) {
    self->fell_short |= floor <= self->ceiling;
    size_t count = 0;
    for (uint32_t i = 0; i < self->list->count; i++) {
        int32_t id = self->list->tokens[i].id;
        if (self->logits[id] >= floor)
            self->candidates[count++] = (candidate){self->logits[id], id};
    }
    return count;
}

/* Makes candidates of the allowed tokens whose logits reach `floor`, in the order of their ids. */
static size_t gather(sampler *self, float floor) {
    floor = fmaxf(floor, -FLT_MAX);
    if (self->list)
        return gather_listed(self, floor);
    size_t count = 0;
    for (size_t b = 0; b < self->blocks; b++) {
        if (self->block_maxima[b] < floor)
            continue;
        for (size_t id = b * BLOCK, end = id + block_size(self, b); id < end; id++) {
            self->candidates[count] = (candidate){self->logits[id], (int32_t)id};
            count += self->logits[id] >= floor;
        }
    }
    return count;
}

static bool outranks(candidate a, candidate b) {
    return (a.logit > b.logit) | ((a.logit == b.logit) & (a.id < b.id));
}

static void swap(candidate *a, candidate *b) {
    candidate held = *a;
    *a = *b;
    *b = held;
}

/* Splits [low, high) around one of its members, the better ones first. Returns that member's place. */
static size_t partition(candidate *list, size_t low, size_t high) {
    swap(&list[low + (high - low) / 2], &list[high - 1]);
    candidate pivot = list[high - 1];
    size_t place = low;
    for (size_t i = low; i < high - 1; i++) {
        bool better = outranks(list[i], pivot);
        swap(&list[i], &list[place]);
        place += better;
    }
    swap(&list[place], &list[high - 1]);
    return place;
}

/* The candidates' total weight, or their number when `weights` is NULL. */
static double measure(const candidate *list, size_t count, const float *weights) {
    if (!weights)
        return (double)count;
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += weights[list[i].id];
    return sum;
}

/* Quickselect. Moves the best candidates to the front, as few as make measure() reach `goal`, and returns
 * their number. The worst of them comes last. */
static size_t keep_best(candidate *list, size_t count, const float *weights, double goal) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t place = partition(list, low, high);
        double above = measure(list + low, place - low, weights);
        if (above >= goal) {
            high = place;
        } else {
            goal -= above + measure(list + place, 1, weights);
            low = place + 1;
            if (goal <= 0)
                break;
        }
    }
    return low;
}

/* At least k tokens reach the k-th best block maximum, so no token below it needs a look. */
static size_t gather_top(sampler *self, size_t k) {
    float floor = -INFINITY;
    if (k <= self->blocks) {
        for (size_t b = 0; b < self->blocks; b++)
            self->candidates[b] = (candidate){self->block_maxima[b], (int32_t)b};
        keep_best(self->candidates, self->blocks, NULL, (double)k);
        floor = self->candidates[k - 1].logit;
    }
    return keep_best(self->candidates, gather(self, floor), NULL, (double)k);
}

/* The logit of a token that is `ratio` times as likely as the best. */
static float logit_at(const sampler *self, double ratio) {
    return self->best + self->settings.temperature * (float)log(fmin(ratio, 1));
}

/* Leaves the candidates that pass top-k, top-p and min-p. */
static size_t filter(sampler *self) {
    const sluice_sampling *settings = &self->settings;
    double top_p = settings->top_p == 0 ? 1 : settings->top_p, total = self->total;
    float floor = logit_at(self, settings->min_p);
    size_t count;
    if (settings->top_k) {
        count = gather_top(self, settings->top_k);
        total = measure(self->candidates, count, self->weights);
    } else {
        /* Tokens below this probability sum to less than 1 - top_p, so top-p would drop them all. */
        count = gather(self, fmaxf(floor, logit_at(self, (1 - top_p) * total / (double)self->vocabulary)));
    }
    if (top_p < 1)
        count = keep_best(self->candidates, count, self->weights, top_p * total);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (self->candidates[i].logit >= floor)
            self->candidates[kept++] = self->candidates[i];
    return kept;
}

/* Subtracts weights from `distance` until one exceeds what is left, and returns its index. If rounding runs
 * past the end, it returns the last weight that is not zero. */
static size_t walk(const float *weights, size_t count, double *distance) {
    size_t last = 0;
    for (size_t i = 0; i < count; i++) {
        if (*distance < weights[i])
            return i;
        *distance -= weights[i];
        last = weights[i] > 0 ? i : last;
    }
    return last;
}

static bool has_top_p(const sluice_sampling *settings) {
    return settings->top_p != 0 && settings->top_p != 1;
}

static int32_t draw(sampler *self) {
    const sluice_sampling *settings = &self->settings;
    double fraction = random_unit(&self->random);
    if (!settings->top_k && !settings->min_p && !has_top_p(settings)) {
        double distance = fraction * self->total;
        size_t block = walk(self->block_sums, self->blocks, &distance);
        return (int32_t)(block * BLOCK +
                         walk(self->weights + block * BLOCK, block_size(self, block), &distance));
    }
    size_t count = filter(self);
    double distance = fraction * measure(self->candidates, count, self->weights);
    float *weights = self->adjusted; /* reused: the candidates now hold their own logits */
    for (size_t i = 0; i < count; i++)
        weights[i] = self->weights[self->candidates[i].id];
    return self->candidates[walk(weights, count, &distance)].id;
}

static int32_t most_likely(sampler *self) {
    gather(self, self->best);
    return self->candidates[0].id;
}

/* From the model's own logits, weighed at a temperature of 1. */
static void report(sampler *self, int32_t chosen, sluice_logprobs *logprobs) {
    float log_total = (float)log(self->total);
    logprobs->chosen = self->logits[chosen] - self->best - log_total;
    logprobs->top_count =
        self->settings.top_logprobs ? (uint32_t)gather_top(self, self->settings.top_logprobs) : 0;
    for (size_t rank = logprobs->top_count; rank > 0; rank--) {
        keep_best(self->candidates, logprobs->top_count, NULL, (double)rank);
        candidate entry = self->candidates[rank - 1];
        logprobs->top[rank - 1] = (sluice_token_logprob){entry.id, entry.logit - self->best - log_total};
    }
}

bool sluice_logprobs_of(const float *logits, uint32_t vocabulary, int32_t token, uint32_t top_count,
                        sluice_logprobs *logprobs, sluice_error *error) {
    if ((uint32_t)token >= vocabulary)
        return fail(error, SLUICE_E_ARGUMENT, "token %d is not one of the %u that have logits", token,
                    vocabulary);
    sampler *self = sampler_create(&(sluice_sampling){.top_logprobs = top_count}, vocabulary, error);
    if (!self)
        return false;
    weigh(self, logits, 1);
    bool ok = !isnan(self->total) || fail(error, SLUICE_E_ARGUMENT, "the logits are NaN or infinite");
    if (ok)
        report(self, token, logprobs);
    sampler_destroy(self);
    return ok;
}

static bool is_greedy(const sluice_sampling *settings) {
    return settings->temperature < GREEDY_BELOW;
}

static void count_use(sampler *self, int32_t token) {
    mark_seen(self, token);
    self->usages[token].in_answer++;
}

bool sampler_next(sampler *self, const float *logits, int32_t *token, sluice_logprobs *logprobs,
                  sluice_error *error) {
    bool greedy = is_greedy(&self->settings);
    weigh(self, adjust(self, logits), greedy ? 1 : self->settings.temperature);
    if (self->best == -INFINITY && self->kernels.max(logits, self->vocabulary) > -INFINITY)
        return fail(error, SLUICE_E_ARGUMENT, "%s forbid every token; allow at least one",
                    self->allowed ? "the token mask and the logit biases" : "the logit biases");
    if (isnan(self->total))
        return fail(
            error, SLUICE_E_DAMAGED,
            "the model's logits are NaN or infinite; check it with `sluice verify`, or try `--kv f32`");
    *token = greedy ? most_likely(self) : draw(self);
    if (logprobs && self->settings.logprobs) {
        weigh(self, logits, 1);
        report(self, *token, logprobs);
    }
    count_use(self, *token);
    return true;
}

void sampler_skip(sampler *self, int32_t token) {
    if (!is_greedy(&self->settings))
        random_unit(&self->random);
    count_use(self, token);
}

/* For greedy sampling the chance is that at a temperature of 1, which still says how sure the logits are. */
float sampler_guess(sampler *self, const float *logits, int32_t *token) {
    const uint32_t *allowed = self->allowed;
    self->allowed = NULL;
    weigh(self, adjust(self, logits), is_greedy(&self->settings) ? 1 : self->settings.temperature);
    self->allowed = allowed;
    *token = isnan(self->total) ? 0 : most_likely(self);
    return isnan(self->total) ? 0 : (float)(1 / self->total);
}

/* ---- From a list of the best logits ---- */

/* Without top-k, top-p and a plain draw depend on every bit of the whole row's total, which a GPU sums in
 * another order. A mask tends to forbid most of any list. */
candidate_request sampler_wants(const sampler *self) {
    const sluice_sampling *settings = &self->settings;
    uint32_t runs = is_greedy(settings)                       ? 1
                    : settings->top_k                         ? settings->top_k
                    : settings->min_p && !has_top_p(settings) ? MIN_P_RUNS
                                                              : 0;
    if (self->allowed || !runs || runs > MAX_WANTED_RUNS)
        return (candidate_request){0};
    runs += changes_logits(settings) ? SPARE_RUNS : 0;
    return (candidate_request){(uint32_t)self->vocabulary,
                               (uint32_t)max_u64(runs, settings->logprobs ? settings->top_logprobs : 0)};
}

static void spread_list(sampler *self, const candidate_list *list) {
    self->list = list;
    self->ceiling = nextafterf(list->floor, -INFINITY);
    self->logits = self->adjusted;
    for (uint32_t i = 0; i < list->count; i++)
        self->adjusted[list->tokens[i].id] = list->tokens[i].logit;
}

/* The tokens that a bias or a penalty may change; some come twice. */
static int32_t changed_token(const sampler *self, size_t i) {
    return i < self->seen_count ? self->seen[i] : self->biases[i - self->seen_count].token;
}

/* A token outside the list is given the highest logit that it could have, to see how far it could rise. */
static void spread_adjusted_list(sampler *self, const candidate_list *list) {
    size_t changed = self->seen_count + self->settings.bias_count;
    float highest = nextafterf(list->floor, -INFINITY);
    for (size_t i = 0; i < changed; i++)
        self->adjusted[changed_token(self, i)] = highest;
    spread_list(self, list);
    apply_biases_and_penalties(self);

    float listed[MAX_CANDIDATES];
    for (uint32_t i = 0; i < list->count; i++) {
        listed[i] = self->adjusted[list->tokens[i].id];
        self->adjusted[list->tokens[i].id] = -INFINITY;
    }
    for (size_t i = 0; i < changed; i++)
        self->ceiling = fmaxf(self->ceiling, self->adjusted[changed_token(self, i)]);
    for (uint32_t i = 0; i < list->count; i++)
        self->adjusted[list->tokens[i].id] = listed[i];
}

/* Gives the bits that weigh() would, for the listed tokens and for each maximum above the ceiling. */
static void weigh_list(sampler *self, float temperature) {
    const candidate_list *list = self->list;
    float weights[MAX_CANDIDATES], coldness = 1 / temperature;
    for (size_t b = 0; b < self->blocks; b++)
        self->block_maxima[b] = -INFINITY;
    for (uint32_t i = 0; i < list->count; i++) {
        float *maximum = &self->block_maxima[list->tokens[i].id / BLOCK];
        weights[i] = self->logits[list->tokens[i].id];
        *maximum = fmaxf(*maximum, weights[i]);
    }
    self->best = self->kernels.max(self->block_maxima, self->blocks);
    self->kernels.scale(weights, weights, coldness, list->count);
    self->total = self->kernels.exp_sum(weights, list->count, self->best * coldness);
    for (uint32_t i = 0; i < list->count; i++)
        self->weights[list->tokens[i].id] = weights[i];
}

static bool choose_among(sampler *self, const candidate_list *list, int32_t *token,
                         sluice_logprobs *logprobs) {
    bool greedy = is_greedy(&self->settings);
    self->fell_short = false;
    if (changes_logits(&self->settings))
        spread_adjusted_list(self, list);
    else
        spread_list(self, list);
    weigh_list(self, greedy ? 1 : self->settings.temperature);
    if (isnan(self->total))
        return false;
    *token = greedy ? most_likely(self) : draw(self);
    if (logprobs && self->settings.logprobs) {
        spread_list(self, list);
        weigh_list(self, 1);
        self->total = list->sum;
        report(self, *token, logprobs);
    }
    return !self->fell_short;
}

bool sampler_next_among(sampler *self, const candidate_list *list, int32_t *token,
                        sluice_logprobs *logprobs) {
    random_state before = self->random;
    if (!sampler_wants(self).runs || !choose_among(self, list, token, logprobs)) {
        self->random = before;
        return false;
    }
    count_use(self, *token);
    return true;
}
