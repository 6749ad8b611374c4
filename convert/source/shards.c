#include "convert/source/shards.h"

#include <stdlib.h>
#include <string.h>

#define SINGLE_NAME "model.safetensors"
#define INDEX_NAME "model.safetensors.index.json"

enum { HEADER_READERS = 8 }; /* to hide the network's round trips */

typedef struct {
    origin *from;
    const char *names[MAX_SHARDS];
    size_t count;
    json_t *known;            /* the names again, as a set */
    const json_t *weight_map; /* NULL without an index */
    os_mutex *lock;           /* guards `tensors`, and keeps just one parsed header in memory */
    stored_list *tensors;
} shard_set;

/* Whether a shard's name stays inside the checkpoint's folder. Windows' rules apply on every system. */
static bool stays_inside(const char *name) {
    if (strpbrk(name, "\\:"))
        return false;
    for (;;) {
        size_t length = strcspn(name, "/");
        if (strspn(name, ". ") >= length)
            return false;
        if (!name[length])
            return true;
        name += length + 1;
    }
}

static bool add_shard(shard_set *shards, const char *name, sluice_error *error) {
    if (json_object_get(shards->known, name))
        return true;
    if (!stays_inside(name))
        return fail(error, SLUICE_E_FORMAT, "shard \"%s\" is not a name inside the checkpoint's folder",
                    name);
    if (shards->count == MAX_SHARDS)
        return fail(error, SLUICE_E_LIMIT, "there are more than %d shards", MAX_SHARDS);
    shards->names[shards->count++] = name;
    return json_object_set_new_nocheck(shards->known, name, json_true()) == 0 || fail_memory(error);
}

static bool add_indexed(shard_set *shards, const json_t *index, sluice_error *error) {
    json_t *map = json_member(index, "weight_map"), *shard;
    const char *tensor;
    if (json_object_size(map) == 0)
        return fail(error, SLUICE_E_FORMAT, "there is no weight_map; download the file again");
    shards->weight_map = map;
    json_object_foreach(map, tensor, shard) {
        if (!json_is_string(shard))
            return fail(error, SLUICE_E_FORMAT, "the shard of tensor %s is not a file name", tensor);
        if (!add_shard(shards, json_string_value(shard), error))
            return false;
    }
    return true;
}

static bool refuse_weightless(origin *from, sluice_error *error) {
    static const char *const pickles[] = {"pytorch_model.bin", "pytorch_model.bin.index.json"};
    for (size_t i = 0; i < COUNT_OF(pickles); i++) {
        const origin_file *file;
        if (!origin_open(from, pickles[i], &file, error))
            return false;
        if (file)
            return fail(
                error, SLUICE_E_UNSUPPORTED,
                "%s: these weights are PyTorch pickles, which can run code and are never read; get the "
                "safetensors release, or load the model in transformers and call save_pretrained",
                file->path);
    }
    return fail(error, SLUICE_E_NOT_FOUND,
                "%s has neither " SINGLE_NAME " nor " INDEX_NAME
                "; give a model's safetensors release, or the name of a GGUF file",
                from->name);
}

/* Without an index, every safetensors file of a folder counts. */
static bool add_listed(shard_set *shards, os_listing *listing, sluice_error *error) {
    origin *from = shards->from;
    if (!from->hub && !os_list_folder(from->name, listing, error))
        return false;
    for (size_t i = 0; i < listing->count; i++) {
        const char *name = listing->names[i];
        if (name[0] != '.' && string_ends_with(name, ".safetensors") && !add_shard(shards, name, error))
            return fail_in(error, "%s", from->name);
    }
    return shards->count || refuse_weightless(from, error);
}

/* A shard may hold a stale copy of a tensor that the index finds in another. */
static void drop_superseded(shard_set *shards, size_t first, const char *shard) {
    stored_list *tensors = shards->tensors;
    size_t kept = first;
    for (size_t i = first; i < tensors->count; i++) {
        const char *home = json_string_value(json_object_get(shards->weight_map, tensors->items[i].name));
        if (home && strcmp(home, shard) != 0)
            free(tensors->items[i].name);
        else
            tensors->items[kept++] = tensors->items[i];
    }
    tensors->count = kept;
}

static bool load_shard(void *context, unsigned worker, size_t index, sluice_error *error) {
    (void)worker;
    shard_set *shards = context;
    const char *name = shards->names[index];
    const origin_file *file;
    if (!origin_open(shards->from, name, &file, error))
        return false;
    if (!file)
        return fail(error, SLUICE_E_NOT_FOUND, "%s: shard %s is missing; finish the download and try again",
                    shards->from->name, name);
    size_t size;
    char *header = safetensors_read_header(file, &size, error);
    if (!header)
        return false;
    os_mutex_lock(shards->lock);
    size_t first = shards->tensors->count;
    bool ok = safetensors_parse(header, size, file, shards->tensors, error);
    drop_superseded(shards, first, name);
    os_mutex_unlock(shards->lock);
    free(header);
    return ok && parallel_job_advance(shards->from->parallel, size, error);
}

static bool sort_and_check(const shard_set *shards, sluice_error *error) {
    stored_list *tensors = shards->tensors;
    if (!stored_list_sort(tensors, error))
        return false;
    const char *name;
    json_t *shard;
    json_object_foreach((json_t *)shards->weight_map, name, shard) {
        if (!stored_list_find(tensors, name))
            return fail(error, SLUICE_E_FORMAT,
                        "%s: the index puts tensor %s in %s, which lacks it; download both again",
                        shards->from->name, name, json_string_value(shard));
    }
    return true;
}

/* Like transformers, prefers a single file to an index. The names point into `index` or `listing`. */
static bool find_shards(shard_set *shards, json_t **index, os_listing *listing, sluice_error *error) {
    const origin_file *single;
    if (!origin_open(shards->from, SINGLE_NAME, &single, error))
        return false;
    if (single)
        return add_shard(shards, SINGLE_NAME, error);
    byte_buffer text;
    bool ok = origin_read_json(shards->from, INDEX_NAME, MAX_INDEX_BYTES, &text, index, error);
    buffer_free(&text);
    if (!ok)
        return false;
    if (!*index)
        return add_listed(shards, listing, error);
    return add_indexed(shards, *index, error) || fail_in(error, "%s: " INDEX_NAME, shards->from->name);
}

bool shards_load(origin *from, stored_list *tensors, sluice_error *error) {
    shard_set shards = {.from = from, .known = json_object(), .lock = os_mutex_new(), .tensors = tensors};
    json_t *index = NULL;
    os_listing listing = {0};
    parallel_job_begin_stage(from->parallel, "reading headers", 0, 0);
    bool ok = ((shards.known && shards.lock) || fail_memory(error)) &&
              find_shards(&shards, &index, &listing, error) &&
              parallel_job_run(from->parallel, shards.count, from->hub ? HEADER_READERS : 1, load_shard,
                               &shards, error) &&
              sort_and_check(&shards, error);
    json_decref(shards.known);
    json_decref(index);
    os_listing_free(&listing);
    os_mutex_free(shards.lock);
    return ok;
}
