/* The best logits of each row. Many blocks sum up the runs, and one then reads again the few that matter. */
#ifndef CUDA_KERNELS_CANDIDATES_CUH
#define CUDA_KERNELS_CANDIDATES_CUH

#include "cuda/kernels/index.cuh"

constexpr uint32_t LANE_LOGITS = LOGIT_RUN / WARP;

DEVICE uint32_t id_in_run(uint32_t run, uint32_t i) {
    return run * LOGIT_RUN + i * WARP + lane_index();
}

/* Ids from `end` on get `otherwise`. */
DEVICE void load_run(const candidates_step &s, uint32_t run, uint32_t end, float otherwise,
                     float (&logits)[LANE_LOGITS]) {
    const float *row = s.logits + (size_t)blockIdx.y * s.vocab;
    UNROLLED_FOR (uint32_t i = 0; i < LANE_LOGITS; i++)
        logits[i] = id_in_run(run, i) < end ? load_constant<float>(row + id_in_run(run, i)) : otherwise;
}

/* A warp for each run. The grid is blocks of runs by rows. */
DEVICE void run_candidates_scan(const shortlisting &x) {
    uint32_t run = blockIdx.x * SCAN_WARPS + warp_index();
    if (run >= x.runs)
        return;
    float logits[LANE_LOGITS], peak = -INFINITY, sum = 0;
    load_run(x.step, run, x.step.vocab, 0, logits);
    UNROLLED_FOR (uint32_t i = 0; i < LANE_LOGITS; i++) {
        sum = fabsf(logits[i]) < MAX_SANE_LOGIT ? sum : NAN;
        if (id_in_run(run, i) < x.step.wanted.choices)
            peak = fmaxf(peak, logits[i]);
    }
    peak = lanes_max(peak);
    UNROLLED_FOR (uint32_t i = 0; i < LANE_LOGITS; i++)
        if (id_in_run(run, i) < x.step.wanted.choices)
            sum += expf(logits[i] - peak);
    sum = lanes_sum(sum);
    if (lane_index() == 0) {
        x.peaks[(size_t)blockIdx.y * x.runs + run] = peak;
        x.sums[(size_t)blockIdx.y * x.runs + run] = sum;
    }
}

DEVICE float row_sum(const float *peaks, const float *sums, uint32_t runs, candidates_space &space) {
    float peak = -INFINITY, sum = 0;
    for (uint32_t run = threadIdx.x; run < runs; run += blockDim.x)
        peak = fmaxf(peak, peaks[run]);
    peak = block_max(peak, space.peak);
    for (uint32_t run = threadIdx.x; run < runs; run += blockDim.x)
        sum += sums[run] * expf(peaks[run] - peak);
    return block_sum(sum, space.sum);
}

DEVICE float find_floor(const float *peaks, candidate_request wanted, select_space &space) {
    if (wanted.choices <= MAX_CANDIDATES)
        return -INFINITY;
    uint32_t runs = divide_up(wanted.choices, LOGIT_RUN);
    return score_of_key(find_cut(peaks, runs, min(wanted.runs, runs), space).key);
}

/* Counts the run's candidates on from `place`, and writes those that fit unless `tokens` is null. */
DEVICE uint32_t list_run(const candidates_step &s, uint32_t run, float floor, token_logit *tokens,
                         uint32_t place) {
    float logits[LANE_LOGITS];
    load_run(s, run, s.wanted.choices, NAN, logits);
    UNROLLED_FOR (uint32_t i = 0; i < LANE_LOGITS; i++) {
        uint32_t reaching = __ballot_sync(ALL_LANES, logits[i] >= floor);
        uint32_t own = place + __popc(reaching & ((1u << lane_index()) - 1));
        if (tokens && logits[i] >= floor && own < MAX_CANDIDATES)
            tokens[own] = {logits[i], (int32_t)id_in_run(run, i)};
        place += __popc(reaching);
    }
    return place;
}

DEVICE uint32_t candidates_before(const uint32_t *counts, uint32_t end) {
    uint32_t sum = 0;
    for (uint32_t run = lane_index(); run < end; run += WARP)
        sum += counts[run];
    return lanes_sum(sum);
}

/* A block for each row. Likely tokens have ids near one another, so the warps take the runs in turn. */
DEVICE void run_candidates_list(const shortlisting &x) {
    candidates_space &space = shared_memory<candidates_space>();
    size_t first = (size_t)blockIdx.y * x.runs;
    const float *peaks = x.peaks + first;
    uint32_t *counts = x.counts + first, warps = blockDim.x / WARP;
    candidate_list &list = x.step.lists[blockIdx.y];

    float sum = row_sum(peaks, x.sums + first, x.runs, space);
    float floor = find_floor(peaks, x.step.wanted, space.select);
    for (uint32_t run = warp_index(); run < x.runs; run += warps) {
        uint32_t count = peaks[run] >= floor ? list_run(x.step, run, floor, nullptr, 0) : 0;
        if (lane_index() == 0)
            counts[run] = count;
    }
    __syncthreads();
    for (uint32_t run = warp_index(); run < x.runs; run += warps)
        if (peaks[run] >= floor)
            list_run(x.step, run, floor, list.tokens, candidates_before(counts, run));
    if (warp_index() != 0)
        return;
    uint32_t count = candidates_before(counts, x.runs);
    if (lane_index() == 0)
        list.count = count, list.floor = floor, list.sum = sum;
}

#endif
