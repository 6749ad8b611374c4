/* Uploading the trunk. It passes through two small buffers and is checked on the way, so the host never
 * holds it. */
#include "base/hash.h"
#include "runtime/gpu/state.h"

bool weights_include(const gpu_tier *gpu, const piece *tensor) {
    if (tensor->kind != PIECE_TENSOR)
        return false;
    if (tensor->layer != NO_LAYER)
        return tensor->layer < gpu->share.layers;
    if (tensor->role == ROLE_ROPE_FREQUENCIES)
        return true;
    return runs_head(gpu) && (tensor->role != ROLE_EMBEDDING || gpu->desc->tied_head);
}

uint64_t weights_bytes(const gpu_tier *gpu) {
    size_t count;
    const piece *pieces = container_pieces(gpu->file, &count);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count && pieces[i].kind == PIECE_TENSOR; i++)
        bytes += weights_include(gpu, &pieces[i]) ? round_up(pieces[i].size, DEVICE_ALIGNMENT) : 0;
    return bytes;
}

void weights_count_taken(gpu_tier *gpu) {
    size_t count;
    const piece *pieces = container_pieces(gpu->file, &count);
    gpu->share.trunk_prefix = trunk_gpu_prefix(gpu->file, gpu->share.layers);
    gpu->share.trunk_taken = 0;
    for (const piece *tensor = pieces; tensor < pieces + count && tensor->kind == PIECE_TENSOR; tensor++)
        gpu->share.trunk_taken += tensor_leaves_host(gpu->file, tensor, gpu->share.layers) ? tensor->size : 0;
}

typedef struct {
    gpu_tier *gpu;
    hash_stream *hash;
    gpu_mark emptied[2];
    uint32_t turn;
    uint64_t done, total; /* bytes of the arena */
} uploading;

static bool upload_tensor(uploading *work, const piece *tensor, uint8_t *to, sluice_error *error) {
    const gpu_tier *gpu = work->gpu;
    hash_stream_reset(work->hash);
    for (uint64_t done = 0; done < tensor->size; done += CHUNK_BYTES, work->turn ^= 1) {
        size_t size = min_u64(CHUNK_BYTES, tensor->size - done);
        uint8_t *chunk = gpu->shared.chunks + work->turn * CHUNK_BYTES;
        if (!gpu->api->wait(first_device(gpu), work->emptied[work->turn], error) ||
            !container_read(gpu->file, tensor->offset + done, chunk, size, error) ||
            !report_progress(gpu->options.monitor, "uploading the trunk", work->done + done, work->total,
                             error))
            return false;
        queue_copy(gpu, to + done, chunk, size);
        work->emptied[work->turn] = gpu->api->mark(first_device(gpu), QUEUE_COMPUTE);
        hash_stream_add(work->hash, chunk, size);
    }
    return container_check_hash(gpu->file, tensor, hash_stream_digest(work->hash), error);
}

bool weights_upload(gpu_tier *gpu, sluice_error *error) {
    uploading work = {.gpu = gpu, .hash = hash_stream_new(), .total = weights_bytes(gpu)};
    bool ok = work.hash || fail_memory(error);
    size_t count;
    const piece *pieces = container_pieces(gpu->file, &count);
    for (const piece *tensor = pieces; ok && tensor < pieces + count; tensor++) {
        if (!weights_include(gpu, tensor))
            continue;
        uint8_t *to = gpu->cards[0].arena + work.done;
        (tensor->layer == NO_LAYER ? &gpu->weights->global : &gpu->weights->layers[tensor->layer])
            ->of[tensor->role]
            .data = to;
        ok = upload_tensor(&work, tensor, to, error);
        work.done += round_up(tensor->size, DEVICE_ALIGNMENT);
    }
    hash_stream_free(work.hash);
    return ok && finish_queue(gpu, first_device(gpu), QUEUE_COMPUTE, error);
}
