#include "convert/source/storage.h"

#include <string.h>

enum { PART_NAME_SIZE = MAX_TENSOR_NAME + 32 };

static void replace_ending(const logical_tensor *tensor, const char *ending, const char *suffix,
                           char name[PART_NAME_SIZE]) {
    const char *whole = tensor->data->name;
    snprintf(name, PART_NAME_SIZE, "%.*s%s", (int)(strlen(whole) - strlen(ending)), whole, suffix);
}

stored_tensor *find_part(const storage_context *context, const logical_tensor *tensor, const char *ending,
                         const char *suffix) {
    char name[PART_NAME_SIZE];
    replace_ending(tensor, ending, suffix, name);
    return stored_list_find(context->stored, name);
}

const stored_tensor *claim_part(const storage_context *context, logical_tensor *tensor, const char *ending,
                                const char *suffix) {
    stored_tensor *part = find_part(context, tensor, ending, suffix);
    if (part) {
        part->hidden = true;
        tensor->facts.stored_bytes += part->size;
    }
    return part;
}

bool rename_tensor(logical_tensor *tensor, const char *ending, const char *suffix, sluice_error *error) {
    char name[PART_NAME_SIZE];
    replace_ending(tensor, ending, suffix, name);
    tensor->facts.name = tensor->own_name = string_copy(name);
    return tensor->own_name || fail_memory(error);
}
