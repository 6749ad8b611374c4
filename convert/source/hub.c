/* A checkpoint on the Hugging Face hub: one commit of one repository, read in ranges and never stored. */
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/hash.h"
#include "convert/source/download.h"
#include "convert/source/origin.h"

/* Scales and norms are tiny and lie side by side, so short reads share blocks and save a request each. */
#define BLOCK_BYTES (256 * KIB)
#define SHORT_READ_BYTES (64 * KIB)
enum { CACHED_BLOCKS = 64, MIN_COMMIT_DIGITS = 40 };

#define PLAIN_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

typedef struct {
    const remote_file *file;
    uint64_t offset;
    uint8_t *bytes;
} cached_block;

typedef struct {
    downloader network;
    char *repository, *revision;
    os_mutex *lock; /* guards the cache */
    cached_block blocks[CACHED_BLOCKS];
    size_t oldest;
} hub;

/* ---- Reading ---- */

static bool copy_cached(hub *self, const remote_file *file, uint64_t offset, uint8_t *data, size_t size) {
    bool found = false;
    os_mutex_lock(self->lock);
    for (const cached_block *block = self->blocks; !found && block < self->blocks + CACHED_BLOCKS; block++) {
        found = block->file == file && block->offset == offset - offset % BLOCK_BYTES;
        if (found)
            memcpy(data, block->bytes + offset % BLOCK_BYTES, size);
    }
    os_mutex_unlock(self->lock);
    return found;
}

/* The range lies within one block. What is past the end of the file reads as zeros. */
static bool read_in_block(hub *self, remote_file *file, uint64_t offset, uint8_t *data, size_t size,
                          sluice_error *error) {
    if (copy_cached(self, file, offset, data, size))
        return true;
    cached_block block = {file, offset - offset % BLOCK_BYTES, calloc(1, BLOCK_BYTES)};
    if (!block.bytes)
        return fail_memory(error);
    if (!download(&self->network, file, block.offset, block.bytes, BLOCK_BYTES, error)) {
        free(block.bytes);
        return false;
    }
    memcpy(data, block.bytes + offset % BLOCK_BYTES, size);
    os_mutex_lock(self->lock);
    free(self->blocks[self->oldest].bytes);
    self->blocks[self->oldest] = block;
    self->oldest = (self->oldest + 1) % CACHED_BLOCKS;
    os_mutex_unlock(self->lock);
    return true;
}

static bool read_file(const origin_file *file, uint64_t offset, void *data, size_t size,
                      sluice_error *error) {
    hub *self = file->origin->hub;
    if (size > SHORT_READ_BYTES)
        return download(&self->network, file->remote, offset, data, size, error);
    size_t head = min_u64(size, BLOCK_BYTES - offset % BLOCK_BYTES);
    return read_in_block(self, file->remote, offset, data, head, error) &&
           (head == size ||
            read_in_block(self, file->remote, offset + head, (uint8_t *)data + head, size - head, error));
}

/* ---- Files ---- */

static void append_escaped(byte_buffer *url, const char *text, const char *kept) {
    for (; *text; text++)
        buffer_printf(url, strchr(kept, *text) ? "%c" : "%%%02X", (unsigned char)*text);
}

static char *url_of(const hub *self, const char *name) {
    byte_buffer url = {0};
    buffer_printf(&url, "%s/%s/resolve/", self->network.endpoint, self->repository);
    append_escaped(&url, self->revision, PLAIN_CHARACTERS);
    buffer_append_byte(&url, '/');
    append_escaped(&url, name, PLAIN_CHARACTERS "/");
    return buffer_take(&url);
}

static bool open_file(origin_file *file, const char *name, sluice_error *error) {
    hub *self = file->origin->hub;
    remote_file *remote = file->remote = malloc(sizeof *remote);
    if (!remote)
        return fail_memory(error);
    *remote = (remote_file){.label = file->path, .url = url_of(self, name), .size = UINT64_MAX};
    if (!remote->url)
        return fail_memory(error);

    uint8_t start[SHORT_READ_BYTES];
    if (!read_in_block(self, remote, 0, start, sizeof start, error))
        return false;
    file->size = remote->size;
    /* An ETag stays the same across commits that leave the file alone. Another endpoint may send neither. */
    uint64_t version =
        remote->content_tag ? remote->content_tag : hash_bytes(self->revision, strlen(self->revision));
    file->stamp = hash_seeded(start, sizeof start, version);
    return true;
}

static void close_file(origin_file *file) {
    remote_file *remote = file->remote;
    if (remote)
        remote_file_finish(remote);
    free(remote);
}

/* ---- The repository ---- */

static bool is_repository_name(const char *name) {
    size_t owner = strspn(name, PLAIN_CHARACTERS);
    const char *model = name[owner] == '/' ? name + owner + 1 : name;
    return owner > 0 && *name != '.' && *model && *model != '.' && !model[strspn(model, PLAIN_CHARACTERS)];
}

static bool is_commit(const char *revision) {
    size_t digits = strspn(revision, "0123456789abcdef");
    return digits >= MIN_COMMIT_DIGITS && !revision[digits];
}

/* What follows ORG/NAME is the path of a GGUF file. It may not lead to another repository. */
static bool split_off_file(origin *self, char *repository, sluice_error *error) {
    char *first = strchr(repository, '/'), *second = first ? strchr(first + 1, '/') : NULL;
    const char *suffix = second ? strrchr(second, '.') : NULL;
    if (!suffix || !string_equal_ignoring_case(suffix, ".gguf") || strstr(second, "/."))
        return true;
    *second = '\0';
    self->gguf_name = string_copy(second + 1);
    return self->gguf_name || fail_memory(error);
}

static bool parse_name(origin *self, const char *name, sluice_error *error) {
    hub *state = self->hub;
    size_t length = strcspn(name, "@");
    state->repository = string_copy_bytes(name, length);
    state->revision = string_copy(name[length] ? name + length + 1 : "main");
    if (!state->repository || !state->revision)
        return fail_memory(error);
    return split_off_file(self, state->repository, error) &&
           ((is_repository_name(state->repository) && *state->revision && *state->revision != '.') ||
            fail(error, SLUICE_E_ARGUMENT,
                 "hf:%s is not of the form hf:ORG/NAME or hf:ORG/NAME/FILE.gguf, with or without @REVISION",
                 name));
}

static bool set_name(origin *self, sluice_error *error) {
    const hub *state = self->hub;
    const char *file = self->gguf_name;
    free(self->name);
    free(self->root);
    self->name =
        string_format("hf:%s%s%s@%s", state->repository, file ? "/" : "", file ? file : "", state->revision);
    self->root = string_format("hf:%s@%s", state->repository, state->revision);
    return (self->name && self->root) || fail_memory(error);
}

/* A branch may move during the hours that a conversion takes, so all reads name the commit instead. */
static bool pin_commit(origin *self, sluice_error *error) {
    hub *state = self->hub;
    const char *file = self->gguf_name ? self->gguf_name : "config.json";
    remote_file probe = {.label = self->name, .url = url_of(state, file), .size = UINT64_MAX};
    uint8_t byte;
    bool ok = probe.url ? download(&state->network, &probe, 0, &byte, 1, error) : fail_memory(error);
    remote_file_finish(&probe);
    if (!ok)
        return error->status == SLUICE_E_NOT_FOUND &&
               fail(error, SLUICE_E_NOT_FOUND,
                    "%s: there is no such model, or it has no %s; check the name (a GGUF release is written "
                    "hf:ORG/NAME/FILE.gguf)",
                    self->name, file);
    if (!is_commit(probe.commit)) {
        if (!is_commit(state->revision))
            parallel_job_note(self->parallel, "%s cannot be pinned: the server does not tell the commit",
                              self->name);
        return true;
    }
    free(state->revision);
    state->revision = string_copy(probe.commit);
    if (!state->revision)
        return fail_memory(error);
    if (!set_name(self, error))
        return false;
    parallel_job_note(self->parallel, "reading %s", self->name);
    return true;
}

static void finish(origin *self) {
    hub *state = self->hub;
    for (size_t i = 0; i < CACHED_BLOCKS; i++)
        free(state->blocks[i].bytes);
    downloader_finish(&state->network);
    os_mutex_free(state->lock);
    free(state->revision);
    free(state->repository);
    free(state);
}

bool hub_start(origin *self, const char *repository, sluice_error *error) {
    static const origin_methods methods = {open_file, read_file, close_file, finish};
    hub *state = self->hub = calloc(1, sizeof *state);
    if (!state)
        return fail_memory(error);
    self->methods = &methods;
    state->lock = os_mutex_new();
    parallel_job_begin_stage(self->parallel, "connecting", 0, 0);
    return (state->lock || fail_memory(error)) && parse_name(self, repository, error) &&
           set_name(self, error) && downloader_start(&state->network, self->parallel, error) &&
           pin_commit(self, error);
}
