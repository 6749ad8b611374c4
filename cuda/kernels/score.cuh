/* Dot products of queries and cached keys in full precision, for any size and any type of cache. */
#ifndef CUDA_KERNELS_SCORE_CUH
#define CUDA_KERNELS_SCORE_CUH

#include "cuda/kernels/kv_rows.cuh"

/* The factors are in shared memory. */
template <int ROWS> DEVICE void add_scaled(float (&sums)[ROWS], const float (&factors)[ROWS], float value) {
    float loaded[ROWS];
    UNROLLED_FOR (int r = 0; r < ROWS; r += 4)
        unpack(load<float4>(factors + r), loaded + r);
    UNROLLED_FOR (int r = 0; r < ROWS; r++)
        sums[r] += loaded[r] * value;
}

/* Each thread of the block scores its own key against the same ROWS queries. query_of gives NULL for zeros.
 */
template <int ROWS, class QUERY>
DEVICE void score_key(const cached_row &key, bool wanted, uint32_t dim, QUERY query_of,
                      float (&staged)[SCORE_DEPTH][ROWS], float (&scores)[ROWS]) {
    UNROLLED_FOR (int r = 0; r < ROWS; r++)
        scores[r] = 0;
    for (uint32_t first = 0; first < dim; first += SCORE_DEPTH) {
        uint32_t depth = min(dim - first, (uint32_t)SCORE_DEPTH);
        __syncthreads();
        UNROLLED_FOR (uint32_t r = 0; r < ROWS; r++) {
            const float *query = query_of(r);
            staged[threadIdx.x][r] =
                query && threadIdx.x < depth ? load_constant<float>(query + first + threadIdx.x) : 0;
        }
        __syncthreads();
        with_kv_type(key.type, [&](auto type) {
            cached_row typed = {key.rows, key.count, key.index, decltype(type)::TYPE};
            UNROLLED_BY(8)
            for (uint32_t d = 0; d < (wanted ? depth : 0); d++)
                add_scaled(scores, staged[d], typed.read(first + d));
        });
    }
}

#endif
