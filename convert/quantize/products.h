/* Matrix products in which every sum is taken in order, without fused operations. */

enum { PANEL_DEPTH = 128, PRODUCT_VECTORS = 2 };

LANE_FUNCTION void add_block(const product_job *job, size_t row, size_t column, size_t first, size_t depth,
                             const float *panel) {
    floats sums[PRODUCT_ROWS][PRODUCT_VECTORS];
    float *out = job->sums + row * job->stride + column;
    const float *left = job->left.values + row * job->left.stride + first * job->left.depth_stride;
#pragma GCC unroll 4
    for (size_t i = 0; i < PRODUCT_ROWS; i++) {
        memcpy(&sums[i][0], out + i * job->stride, sizeof(floats));
        memcpy(&sums[i][1], out + i * job->stride + LANES, sizeof(floats));
    }
    for (size_t k = 0; k < depth; k++, left += job->left.depth_stride, panel += PRODUCT_COLUMNS) {
        floats low, high;
        memcpy(&low, panel, sizeof low);
        memcpy(&high, panel + LANES, sizeof high);
#pragma GCC unroll 4
        for (size_t i = 0; i < PRODUCT_ROWS; i++) {
            sums[i][0] += low * left[i * job->left.stride];
            sums[i][1] += high * left[i * job->left.stride];
        }
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < PRODUCT_ROWS; i++) {
        memcpy(out + i * job->stride, &sums[i][0], sizeof(floats));
        memcpy(out + i * job->stride + LANES, &sums[i][1], sizeof(floats));
    }
}

static TARGET void add_products(const product_job *job) {
    _Alignas(64) float panel[PANEL_DEPTH][PRODUCT_COLUMNS];
    for (size_t first = 0; first < job->depth; first += PANEL_DEPTH)
        for (size_t column = 0; column < job->columns; column += PRODUCT_COLUMNS) {
            size_t depth = min_u64(PANEL_DEPTH, job->depth - first);
            const product_side *right = &job->right;
            for (size_t k = 0; k < depth; k++)
                for (size_t j = column; j < column + PRODUCT_COLUMNS; j++)
                    panel[k][j - column] =
                        j < job->columns
                            ? right->values[j * right->stride + (first + k) * right->depth_stride]
                            : 0;
            for (size_t row = job->is_lower ? column : 0; row < job->rows; row += PRODUCT_ROWS)
                for (size_t j = 0; j < PRODUCT_COLUMNS; j += (size_t)PRODUCT_VECTORS * LANES)
                    add_block(job, row, column + j, first, depth, &panel[0][j]);
        }
}
