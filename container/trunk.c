/* Checking the trunk and reading the embedding, without ever touching an untied embedding's mapping. */
#include "base/os.h"
#include "base/parallel_job.h"
#include "container/catalog.h"
#include "container/container.h"

static bool is_on_demand(const container *file, const piece *tensor) {
    return tensor->role == ROLE_EMBEDDING && !container_description(file)->tied_head;
}

bool container_tensor_leaves_host(const container *file, const piece *tensor, uint32_t first_host_layer) {
    const model_desc *desc = container_description(file);
    if (tensor->layer == NO_LAYER)
        return tensor->role == (desc->tied_head ? ROLE_EMBEDDING : ROLE_HEAD) &&
               first_host_layer == desc->layer_count;
    tensor_shape shape;
    return tensor->layer < first_host_layer && tensor_shape_of(desc, tensor->layer, tensor->role, &shape) &&
           shape.precision == PRECISION_TRUNK;
}

typedef struct {
    const container *file;
    uint32_t first_host_layer;
} trunk_check;

static bool is_used_on_host(const container *file, const piece *tensor, uint32_t first_host_layer) {
    bool is_hidden = !container_tensor(file, tensor->layer, tensor->role);
    return !is_hidden &&
           (tensor->role == ROLE_EMBEDDING || !container_tensor_leaves_host(file, tensor, first_host_layer));
}

/* Goes through the tensors backwards, so that the largest, the embedding and the head, start first. */
static bool check_tensor(void *context, size_t index, sweep_worker *worker) {
    const trunk_check *check = context;
    const container *file = check->file;
    const catalog *contents = container_catalog(file);
    const piece *tensor = &contents->pieces[contents->counts[PIECE_TENSOR] - 1 - index];
    if (!is_used_on_host(file, tensor, check->first_host_layer))
        return true;
    const uint8_t *mapped = container_matrix(file, tensor->layer, tensor->role).data;
    bool is_read =
        is_on_demand(file, tensor) || container_tensor_leaves_host(file, tensor, check->first_host_layer);
    for (uint64_t done = 0; done < tensor->size; done += SWEEP_CHUNK) {
        size_t size = min_u64(SWEEP_CHUNK, tensor->size - done);
        if (is_read) {
            if (!container_read(file, tensor->offset + done, worker->buffer, size, &worker->error))
                return false;
            hash_stream_add(worker->hash, worker->buffer, size);
        } else {
            os_advise(mapped + done, size, OS_POPULATE);
            hash_stream_add(worker->hash, mapped + done, size);
        }
        if (!sweep_advance(worker, size))
            return false;
    }
    return container_check_hash(file, tensor, hash_stream_digest(worker->hash), &worker->error);
}

bool container_check_host_trunk(const container *file, uint32_t first_host_layer,
                                const sluice_monitor *monitor, sluice_error *error) {
    const catalog *contents = container_catalog(file);
    sweep_plan plan = {
        .job = check_tensor,
        .context = &(trunk_check){file, first_host_layer},
        .job_count = contents->counts[PIECE_TENSOR],
        .monitor = monitor,
        .stage = "loading",
    };
    for (size_t i = 0; i < plan.job_count; i++)
        if (is_used_on_host(file, &contents->pieces[i], first_host_layer))
            plan.total_bytes += contents->pieces[i].size;
    return sweep_run(&plan, error);
}

bool container_check_trunk(const container *file, const sluice_monitor *monitor, sluice_error *error) {
    return container_check_host_trunk(file, 0, monitor, error);
}

bool container_recheck_trunk(const container *file, sluice_error *error) {
    return !os_file_changed(container_handle(file)) || container_check_trunk(file, NULL, error);
}

/* The fewest rows that lie together in the file. */
static uint32_t rows_per_read(weight_type type) {
    return WEIGHT_FORMATS[type].block_rows;
}

size_t container_embedding_scratch(const container *file) {
    const piece *tensor = container_tensor(file, NO_LAYER, ROLE_EMBEDDING);
    return matrix_bytes(tensor->type, rows_per_read(tensor->type), tensor->columns);
}

bool container_read_embedding_row(const container *file, uint32_t token, void *scratch, float *values,
                                  sluice_error *error) {
    const piece *tensor = container_tensor(file, NO_LAYER, ROLE_EMBEDDING);
    matrix rows = {scratch, tensor->type, rows_per_read(tensor->type), tensor->columns};
    size_t size = container_embedding_scratch(file);
    if (!container_read(file, tensor->offset + (uint64_t)(token / rows.rows) * size, scratch, size, error))
        return false;
    matrix_read_row(&rows, token % rows.rows, values);
    return true;
}

bool container_embedding_row(const container *file, uint32_t token, void *scratch, float *values,
                             sluice_error *error) {
    if (!container_description(file)->tied_head)
        return container_read_embedding_row(file, token, scratch, values, error);
    matrix rows = container_matrix(file, NO_LAYER, ROLE_EMBEDDING);
    matrix_read_row(&rows, token, values);
    return true;
}
