/* A trial runs a few of a model's lists on made-up rows, on the cards or on the CPU. The cards take it
 * through their usual passes, under a program whose other lists are empty. It has its own sequences and its
 * own store, so the model's heat and statistics see nothing of it. */
#ifndef RUNTIME_GPU_TRIAL_H
#define RUNTIME_GPU_TRIAL_H

#include "runtime/gpu/state.h"

enum { TRIAL_MIXER = 1, TRIAL_FFN = 2, TRIAL_HEAD = 4 };

typedef struct {
    uint32_t layer;
    uint32_t lists;    /* any of the three above */
    uint32_t position; /* of the first row; the cache before it is made up too */
    uint32_t card;     /* the only one that holds experts */
} trial;

/* The most rows that a trial adds to a sequence, and the number of different ones that meet routed experts.
 */
enum { MAX_TRIAL_ROWS = 32, ROUTED_TRIAL_ROWS = 3 };

static inline bool trial_is_joined(trial what) {
    return what.lists & (what.lists - 1);
}

/* What the lists add to each row, or with the head, logits. */
typedef struct {
    float *values; /* [rows, width] */
    uint32_t rows, width;
    bool has_wrong_choice; /* of positions or of the best logits, where rounding is no excuse */
} trial_result;

typedef struct {
    gpu_tier *gpu;
    trial what;
    store_options experts; /* the settings of its stores */
    model_program *program;
    host_trunk trunk; /* mapped, for the host does not hold what the cards do */
    cpu_executor cpu;

    void *memory;
    uint64_t memory_bytes;
    handover carried;
    trial_result on_cpu, on_cards;
} trial_rig;

/* The bytes of the trunk that it reads. */
uint64_t trial_weight_bytes(const gpu_tier *gpu, trial what);
/* Whether the same kernels would run at the same sizes, for two trials of one list each. */
bool trials_are_alike(const gpu_tier *gpu, trial a, trial b);

/* The memory that it takes on the host, apart from slabs. The host's executor need not have started. */
bool trial_measure(gpu_tier *gpu, trial what, uint64_t *bytes, sluice_error *error);

/* Close it even after a failure. */
bool trial_open(trial_rig *rig, gpu_tier *gpu, trial what, const store_options *experts, sluice_error *error);
void trial_close(trial_rig *rig);

/* These fill `on_cpu` and `on_cards`. The same seed gives the same rows. */
bool trial_run_on_cpu(trial_rig *rig, uint64_t seed, sluice_error *error);
bool trial_run_on_cards(trial_rig *rig, uint64_t seed, sluice_error *error);

/* ---- trial_passes.c ---- */

/* The most rows of one pass, and the most that `trial_result` gets. */
uint32_t trial_pass_rows(const trial_rig *rig);
uint32_t trial_result_rows(const trial_rig *rig);
/* The most that its sequences hold. */
block_counts trial_blocks(const trial_rig *rig);

/* `cache` is empty, and `result` has room. */
bool trial_run_passes(const trial_rig *rig, const stage *runner, kv_cache *cache, uint64_t seed,
                      trial_result *result, sluice_error *error);

#endif
