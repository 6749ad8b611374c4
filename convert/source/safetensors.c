#include "convert/source/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/size.h"
#include "base/sniff.h"

enum { LENGTH_BYTES = 8 };

static bool read_header_size(const origin_file *file, uint64_t *size, sluice_error *error) {
    char start[SNIFF_BYTES] = {0};
    size_t available = min_u64(sizeof start, file->size);
    if (!origin_read(file, 0, start, available, error))
        return false;
    memcpy(size, start, LENGTH_BYTES);
    if (start[LENGTH_BYTES] != '{' || *size > UINT32_MAX) {
        const char *foreign = sniff_foreign_file(start, available);
        return fail(error, SLUICE_E_FORMAT, "%s is %s", file->path,
                    foreign ? foreign : "not a safetensors file; download it again");
    }
    if (*size > MAX_HEADER_BYTES)
        return fail(error, SLUICE_E_LIMIT, "%s has a header of %s, past the limit of %s", file->path,
                    size_format(*size).text, size_format(MAX_HEADER_BYTES).text);
    return range_fits(LENGTH_BYTES, *size, file->size) ||
           refuse_short_file(file, LENGTH_BYTES + *size, error);
}

char *safetensors_read_header(const origin_file *file, size_t *size, sluice_error *error) {
    uint64_t length;
    if (!read_header_size(file, &length, error))
        return NULL;
    *size = length;
    char *header = malloc(length + 1);
    if (header ? origin_read(file, LENGTH_BYTES, header, length, error) : fail_memory(error))
        return header;
    free(header);
    return NULL;
}

static bool read_size(const json_t *array, size_t index, uint64_t *size) {
    int64_t value = -1;
    bool whole = json_as_integer(json_array_get(array, index), &value);
    *size = (uint64_t)value;
    return whole && value >= 0;
}

static bool parse_shape(const json_t *shape, stored_tensor *tensor, sluice_error *error) {
    if (!json_is_array(shape))
        return fail(error, SLUICE_E_FORMAT, "it has no shape");
    if (json_array_size(shape) > MAX_RANK)
        return fail(error, SLUICE_E_LIMIT, "it has more than %d dimensions", MAX_RANK);
    tensor->rows = tensor->columns = 1;
    for (size_t i = 0; i < json_array_size(shape); i++) {
        uint64_t size;
        if (!read_size(shape, i, &size) || !stored_add_dimension(tensor, size))
            return fail(error, SLUICE_E_FORMAT, "its shape is impossible");
    }
    return true;
}

/* Leaves the offset relative to the start of the data. */
static bool parse_entry(const json_t *entry, stored_tensor *tensor, sluice_error *error) {
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    if (!type)
        return fail(error, SLUICE_E_FORMAT, "it has no dtype");
    tensor->type = dtype_named(type);
    if (!parse_shape(json_object_get(entry, "shape"), tensor, error))
        return false;

    const json_t *offsets = json_object_get(entry, "data_offsets");
    uint64_t end, elements, bytes;
    if (json_array_size(offsets) != 2 || !read_size(offsets, 0, &tensor->offset) ||
        !read_size(offsets, 1, &end) || end < tensor->offset)
        return fail(error, SLUICE_E_FORMAT, "its data_offsets are not a start and an end");
    tensor->size = end - tensor->offset;
    if (!checked_mul(tensor->rows, tensor->columns, &elements) ||
        !checked_mul(elements, dtype_bytes(tensor->type), &bytes) ||
        (tensor->type != DTYPE_OTHER && bytes != tensor->size))
        return fail(error, SLUICE_E_FORMAT, "its shape and type do not make its %" PRIu64 " bytes",
                    tensor->size);
    return true;
}

static bool append_entry(const char *name, const json_t *entry, const origin_file *file, uint64_t data_start,
                         stored_list *tensors, sluice_error *error) {
    if (strlen(name) > MAX_TENSOR_NAME)
        return fail(error, SLUICE_E_LIMIT, "%s: a tensor's name is longer than %d bytes", file->path,
                    MAX_TENSOR_NAME);
    stored_tensor tensor = {.file = file};
    if (!parse_entry(entry, &tensor, error))
        return fail_in(error, "%s: tensor %s", file->path, name);
    tensor.offset += data_start;
    return stored_list_add(tensors, name, tensor, error);
}

bool safetensors_parse(const char *header, size_t size, const origin_file *file, stored_list *tensors,
                       sluice_error *error) {
    json_t *root = json_parse(header, size, file->path, JSON_PARSE_UNIQUE_KEYS, error);
    if (!root)
        return false;
    bool ok = json_is_object(root) ||
              fail(error, SLUICE_E_FORMAT, "%s: the header is not a JSON object", file->path);
    size_t first = tensors->count;
    const char *name;
    json_t *entry;
    json_object_foreach(root, name, entry) {
        if (ok && strcmp(name, "__metadata__") != 0)
            ok = append_entry(name, entry, file, LENGTH_BYTES + size, tensors, error);
    }
    json_decref(root);
    return ok && stored_list_check_places(tensors, first, error);
}
