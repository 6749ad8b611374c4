/* Times decoding on GPU 0 for one request, and for eight that share each pass. Prints JSON. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/os.h"
#include "base/random.h"
#include "sluice/runtime.h"

enum { REQUESTS = 8, MAX_TOKENS = 256, REPETITIONS = 3 };

typedef struct {
    sluice_model *model;
    sluice_session *sessions[REQUESTS];
    uint32_t tokens; /* of each request */
    random_state generator;
} benchmark;

/* From empty sessions, on random tokens, as `sluice bench` does. */
static bool decode(benchmark *work, size_t requests, sluice_error *error) {
    int32_t ids[REQUESTS];
    sluice_feed feeds[REQUESTS];
    for (size_t i = 0; i < requests; i++) {
        sluice_session_clear(work->sessions[i]);
        sluice_session_defer_logits(work->sessions[i], true);
        feeds[i] = (sluice_feed){.session = work->sessions[i], .ids = &ids[i], .count = 1};
    }
    for (uint32_t step = 0; step < work->tokens; step++) {
        for (size_t i = 0; i < requests; i++)
            ids[i] = (int32_t)random_below(&work->generator, sluice_model_describe(work->model)->vocabulary);
        if (!sluice_sessions_feed(feeds, requests, SLUICE_PHASE_DECODE, NULL, error))
            return false;
    }
    return true;
}

static double requested(const sluice_stats *stats) {
    return (double)(stats->store.hits + stats->store.misses);
}

/* After one round that warms up. */
static json_t *time_decoding(benchmark *work, size_t requests, sluice_error *error) {
    if (!decode(work, requests, error))
        return NULL;
    sluice_stats before, after;
    sluice_model_stats(work->model, &before);
    double start = os_seconds();
    for (int i = 0; i < REPETITIONS; i++)
        if (!decode(work, requests, error))
            return NULL;
    double seconds = os_seconds() - start;
    sluice_model_stats(work->model, &after);
    double experts = fmax(1, requested(&after) - requested(&before));
    // clang-format off
    json_t *result = json_pack("{s:f, s:f, s:f}",
                               "tps", (double)(REPETITIONS * requests * work->tokens) / seconds,
                               "hit_rate", (double)(after.store.hits - before.store.hits) / experts,
                               "gpu_hit_rate", (double)(after.store.gpu_hits - before.store.gpu_hits) / experts);
    // clang-format on
    if (!result)
        fail_memory(error);
    return result;
}

static bool time_both(benchmark *work, sluice_error *error) {
    for (size_t i = 0; i < REQUESTS; i++)
        if (!(work->sessions[i] = sluice_session_new(work->model, error)))
            return false;
    json_t *one = time_decoding(work, 1, error), *eight = one ? time_decoding(work, REQUESTS, error) : NULL;
    if (!eight) {
        json_decref(one);
        return false;
    }
    const sluice_model_info *info = sluice_model_describe(work->model);
    json_t *result = json_pack("{s:s?, s:i, s:o, s:o}", "gpu", info->gpu, "gpu_layers", (int)info->gpu_layers,
                               "one", one, "eight", eight);
    bool ok = result && json_dumpf(result, stdout, 0) == 0;
    json_decref(result);
    return ok || fail_memory(error);
}

int main(int argc, char **argv) {
    long tokens = argc == 4 ? strtol(argv[2], NULL, 10) : 0;
    if (tokens < 1 || tokens > MAX_TOKENS) {
        fprintf(stderr, "usage: %s M.slab TOKENS (1 to %d) f16|q8\n", argv[0], MAX_TOKENS);
        return 2;
    }
    /* The card sets aside one full context, which has to hold a page of each request. */
    sluice_options options = {.gpu = "0", .context = REQUESTS * MAX_TOKENS, .forget_heat = true};
    options.kv = strcmp(argv[3], "q8") == 0 ? SLUICE_KV_Q8 : SLUICE_KV_F16;
    sluice_error error;
    benchmark work = {.model = sluice_model_open(argv[1], &options, &error), .tokens = (uint32_t)tokens};
    bool ok = work.model && time_both(&work, &error);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    sluice_model_close(work.model);
    return !ok;
}
