#include "convert/source/gguf/header.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/half.h"
#include "base/size.h"
#include "base/sniff.h"
#include "base/utf8.h"
#include "container/description.h"
#include "convert/source/gguf/blocks.h"

#define MAGIC "GGUF"
#define FIRST_READ_BYTES (64 * KIB)
enum { MAGIC_BYTES = sizeof MAGIC - 1, DEFAULT_ALIGNMENT = 32 };

/* The numbers are the file's. */
typedef enum {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    BOOLEAN,
    STRING,
    ARRAY,
    U64,
    I64,
    F64,
    VALUE_TYPES
} value_type;

static const uint8_t VALUE_BYTES[VALUE_TYPES] = {
    [U8] = 1,  [I8] = 1,  [BOOLEAN] = 1, [U16] = 2, [I16] = 2, [U32] = 4,
    [I32] = 4, [F32] = 4, [U64] = 8,     [I64] = 8, [F64] = 8};

static const struct {
    const char *key;
    value_type type;
} LISTS[GGUF_LISTS] = {
    [LIST_TOKENS] = {"tokenizer.ggml.tokens", STRING},
    [LIST_MERGES] = {"tokenizer.ggml.merges", STRING},
    [LIST_TOKEN_TYPES] = {"tokenizer.ggml.token_type", I32},
    [LIST_SCORES] = {"tokenizer.ggml.scores", F32},
};

typedef struct {
    const origin_file *file;
    gguf_header *header;
    size_t at;
    sluice_error *error;
} parser;

bool is_gguf(const void *start, size_t size) {
    return size >= MAGIC_BYTES && memcmp(start, MAGIC, MAGIC_BYTES) == 0;
}

/* ---- Bytes ---- */

#define refuse(self, status, format, ...)                                                                    \
    fail((self)->error, status, "%s: " format, (self)->file->path, __VA_ARGS__)

/* Nothing says how long the header is, so each read doubles what is known of the file. */
static bool read_up_to(parser *self, uint64_t end) {
    byte_buffer *bytes = &self->header->bytes;
    size_t known = bytes->size;
    uint64_t wanted = max_u64(end, max_u64(2 * known, FIRST_READ_BYTES));
    size_t more = min_u64(wanted, min_u64(self->file->size, MAX_GGUF_HEADER_BYTES)) - known;
    char *room = buffer_extend(bytes, more);
    return room ? origin_read(self->file, known, room, more, self->error) : fail_memory(self->error);
}

/* Moves past `size` bytes. */
static bool take(parser *self, uint64_t size) {
    if (!range_fits(self->at, size, MAX_GGUF_HEADER_BYTES))
        return refuse(self, SLUICE_E_LIMIT, "its header is damaged, or past the limit of %s",
                      size_format(MAX_GGUF_HEADER_BYTES).text);
    self->at += size;
    if (self->at > self->file->size)
        return refuse_short_file(self->file, self->at, self->error);
    return self->at <= self->header->bytes.size || read_up_to(self, self->at);
}

static bool take_unsigned(parser *self, size_t size, uint64_t *value) {
    *value = 0;
    if (!take(self, size))
        return false;
    memcpy(value, self->header->bytes.data + self->at - size, size);
    return true;
}

/* It is valid until the next bytes are taken. */
static bool take_string(parser *self, gguf_string *text) {
    uint64_t size;
    if (!take_unsigned(self, sizeof size, &size) || !take(self, size))
        return false;
    *text = (gguf_string){self->header->bytes.data + self->at - size, size};
    return true;
}

static bool take_name(parser *self, char name[MAX_GGUF_NAME + 1]) {
    gguf_string text;
    if (!take_string(self, &text))
        return false;
    if (text.size > MAX_GGUF_NAME)
        return refuse(self, SLUICE_E_LIMIT, "a key or a tensor's name is longer than %d bytes",
                      MAX_GGUF_NAME);
    if (memchr(text.bytes, 0, text.size) || !utf8_is_valid(text.bytes, text.size))
        return refuse(self, SLUICE_E_FORMAT, "the name before byte %zu is not text; download the file again",
                      self->at);
    memcpy(name, text.bytes, text.size);
    name[text.size] = '\0';
    return true;
}

gguf_string gguf_next_string(const gguf_header *header, size_t *offset) {
    uint64_t size;
    memcpy(&size, header->bytes.data + *offset, sizeof size);
    *offset += sizeof size + size;
    return (gguf_string){header->bytes.data + *offset - size, size};
}

/* ---- Metadata ---- */

static bool take_type(parser *self, const char *key, value_type *type) {
    uint64_t number;
    if (!take_unsigned(self, sizeof(uint32_t), &number))
        return false;
    *type = (value_type)min_u64(number, VALUE_TYPES);
    return *type < VALUE_TYPES ||
           refuse(self, SLUICE_E_FORMAT, "%s has a value of no known type; download the file again", key);
}

static json_t *number_from_bits(value_type type, uint64_t bits) {
    if (type == BOOLEAN)
        return json_boolean(bits);
    if (type == F32 || type == F64) {
        double real = f32_from_bits((uint32_t)bits);
        if (type == F64)
            memcpy(&real, &bits, sizeof real);
        return isfinite(real) ? json_real(real) : json_string("not finite");
    }
    unsigned spare = 64 - 8 * VALUE_BYTES[type];
    bool is_signed = type == I8 || type == I16 || type == I32 || type == I64;
    return json_integer(is_signed ? (int64_t)(bits << spare) >> spare : (int64_t)min_u64(bits, INT64_MAX));
}

static json_t *take_scalar(parser *self, value_type type) {
    gguf_string text = {0};
    uint64_t bits = 0;
    if (!(type == STRING ? take_string(self, &text) : take_unsigned(self, VALUE_BYTES[type], &bits)))
        return NULL;
    json_t *value =
        type == STRING ? json_repaired_string(text.bytes, text.size) : number_from_bits(type, bits);
    return value ? value : no_memory(self->error);
}

static json_t *take_items(parser *self, value_type type, uint64_t count) {
    json_t *items = json_array();
    for (uint64_t i = 0; items && i < count; i++) {
        json_t *item = take_scalar(self, type);
        if (!item) {
            json_decref(items);
            return NULL;
        }
        items = json_with_item(items, item);
    }
    return items ? items : no_memory(self->error);
}

static bool skip_items(parser *self, value_type type, uint64_t count) {
    if (type != STRING)
        return take(self, min_u64(count, UINT32_MAX) * VALUE_BYTES[type]);
    bool ok = true;
    for (uint64_t i = 0; ok && i < count; i++)
        ok = take_string(self, &(gguf_string){0});
    return ok;
}

/* The settings that are arrays have an item for each layer. */
static json_t *take_array(parser *self, const char *key) {
    value_type type;
    uint64_t count;
    if (!take_type(self, key, &type) || !take_unsigned(self, sizeof count, &count))
        return NULL;
    gguf_list_kind kind = 0;
    while (kind < GGUF_LISTS && strcmp(key, LISTS[kind].key) != 0)
        kind++;
    if (type == ARRAY || (kind < GGUF_LISTS && type != LISTS[kind].type)) {
        (void)refuse(self, SLUICE_E_FORMAT, "%s is an array of the wrong type; download the file again", key);
        return NULL;
    }
    if (kind < GGUF_LISTS)
        self->header->lists[kind] = (gguf_list){count, self->at};
    else if (count <= MAX_LAYERS)
        return take_items(self, type, count);
    return skip_items(self, type, count) ? json_null() : NULL;
}

static bool take_setting(parser *self) {
    json_t *metadata = self->header->metadata;
    char key[MAX_GGUF_NAME + 1];
    value_type type;
    if (!take_name(self, key) || !take_type(self, key, &type))
        return false;
    if (json_object_get(metadata, key))
        return refuse(self, SLUICE_E_FORMAT, "it has %s twice; download the file again", key);
    json_t *value = type == ARRAY ? take_array(self, key) : take_scalar(self, type);
    return value && (json_object_set_new(metadata, key, value) == 0 || fail_memory(self->error));
}

/* ---- Tensors ---- */

/* GGUF lists the innermost dimension first. */
static bool set_shape(stored_tensor *tensor, const uint64_t *sizes, uint64_t rank, sluice_error *error) {
    tensor->rows = tensor->columns = 1;
    for (uint64_t i = rank; i-- > 0;)
        if ((sizes[i] != 1 || i == 0) && !stored_add_dimension(tensor, sizes[i]))
            return fail(error, SLUICE_E_FORMAT, "its shape is impossible");
    return true;
}

/* Leaves the offset relative to the start of the data. */
static bool take_tensor(parser *self, stored_list *tensors) {
    char name[MAX_GGUF_NAME + 1];
    uint64_t rank, sizes[MAX_GGUF_RANK], type;
    stored_tensor tensor = {.file = self->file};
    if (!take_name(self, name) || !take_unsigned(self, sizeof(uint32_t), &rank))
        return false;
    if (rank > MAX_GGUF_RANK)
        return refuse(self, SLUICE_E_LIMIT, "tensor %s has more than %d dimensions", name, MAX_GGUF_RANK);
    for (uint64_t i = 0; i < rank; i++)
        if (!take_unsigned(self, sizeof *sizes, &sizes[i]))
            return false;
    if (!take_unsigned(self, sizeof(uint32_t), &type) ||
        !take_unsigned(self, sizeof tensor.offset, &tensor.offset))
        return false;
    if (tensor.offset > INT64_MAX / 2)
        return refuse(self, SLUICE_E_FORMAT, "tensor %s has an impossible place; download the file again",
                      name);
    if (!set_shape(&tensor, sizes, rank, self->error) || !set_gguf_type(&tensor, (uint32_t)type, self->error))
        return fail_in(self->error, "%s: tensor %s", self->file->path, name);
    return stored_list_add(tensors, name, tensor, self->error);
}

static bool take_tensors(parser *self, uint64_t count, stored_list *tensors) {
    size_t first = tensors->count;
    for (uint64_t i = 0; i < count; i++)
        if (!take_tensor(self, tensors))
            return false;
    int64_t alignment = DEFAULT_ALIGNMENT;
    if (!json_get_integer(self->header->metadata, "general.alignment", 1, UINT32_MAX, &alignment,
                          self->error))
        return fail_in(self->error, "%s", self->file->path);
    for (size_t i = first; i < tensors->count; i++)
        tensors->items[i].offset += round_up(self->at, (uint64_t)alignment);
    return stored_list_check_places(tensors, first, self->error);
}

/* ---- The whole ---- */

static bool take_signature(parser *self) {
    const byte_buffer *start = &self->header->bytes;
    if (!read_up_to(self, 0))
        return false;
    if (!is_gguf(start->data, start->size))
        return check_not_foreign(self->file->path, start->data, start->size, self->error) &&
               fail(self->error, SLUICE_E_FORMAT, "%s is not a GGUF file; download it again",
                    self->file->path);
    uint64_t version;
    if (!take(self, MAGIC_BYTES) || !take_unsigned(self, sizeof(uint32_t), &version))
        return false;
    return version == 2 || version == 3 ||
           refuse(self, SLUICE_E_UNSUPPORTED,
                  "it is GGUF of version %" PRIu64
                  "%s, and only little-endian versions 2 and 3 can be read; get "
                  "another GGUF of the model, or its safetensors release",
                  version, version > UINT16_MAX ? " or big-endian" : "");
}

bool gguf_read_header(const origin_file *file, gguf_header *header, stored_list *tensors,
                      sluice_error *error) {
    *header = (gguf_header){.metadata = json_object()};
    parser self = {file, header, 0, error};
    uint64_t tensor_count, key_count;
    if (!(header->metadata || fail_memory(error)) || !take_signature(&self) ||
        !take_unsigned(&self, sizeof tensor_count, &tensor_count) ||
        !take_unsigned(&self, sizeof key_count, &key_count))
        return false;
    if (key_count > MAX_GGUF_KEYS || !range_fits(tensors->count, tensor_count, MAX_GGUF_TENSORS))
        return refuse(&self, SLUICE_E_LIMIT, "it is damaged, or past the limit of %d keys or of %d tensors",
                      MAX_GGUF_KEYS, MAX_GGUF_TENSORS);
    for (uint64_t i = 0; i < key_count; i++)
        if (!take_setting(&self))
            return false;
    return take_tensors(&self, tensor_count, tensors);
}

void gguf_header_free(gguf_header *header) {
    buffer_free(&header->bytes);
    json_decref(header->metadata);
}
