#include "base/sniff.h"

#include <string.h>

#include "base/buffer.h"
#include "base/checked.h"

#define PICKLE                                                                                               \
    "a PyTorch pickle, which can run code when loaded and is never read; use the model's safetensors files"
#define ARCHIVE "a compressed archive; unpack it first"
#define HUB_REFUSAL                                                                                          \
    "the hub's error message, saved in place of the file; sign in if need be, and download it again"
#define SIGNATURE(bytes, meaning)                                                                            \
    { bytes, sizeof(bytes) - 1, meaning }

static const struct {
    const char *bytes;
    size_t size;
    const char *meaning;
} signatures[] = {
    SIGNATURE("version https://git-lfs", "a Git LFS pointer, not the file itself; run `git lfs pull` there"),
    SIGNATURE("GGUF", "a GGUF file; give that file to `sluice convert`, and use the container that it makes"),
    SIGNATURE("Entry not found", HUB_REFUSAL),
    SIGNATURE("Invalid username or password", HUB_REFUSAL),
    SIGNATURE("Access to model ", HUB_REFUSAL),
    SIGNATURE("\x80\x02\x8a\x0a", PICKLE),
    SIGNATURE("\x80\x02}q", PICKLE),
    SIGNATURE("\x80\x03}q", PICKLE),
    SIGNATURE("\x80\x04\x95", PICKLE),
    SIGNATURE("\x80\x05\x95", PICKLE),
    SIGNATURE("PK\x03\x04", ARCHIVE),
    SIGNATURE("\x1f\x8b\x08", ARCHIVE),
    SIGNATURE("\x28\xb5\x2f\xfd", ARCHIVE),
    SIGNATURE("\xfd\x37zXZ", ARCHIVE),
};

static bool is_html(const char *text, size_t size) {
    static const char *const openings[] = {"<!doctype html", "<html", "<head>", "<body", "<?xml"};
    size_t at = 0;
    while (at < size && strchr(" \t\r\n\xEF\xBB\xBF", text[at]))
        at++;
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        char opening[16] = {0};
        memcpy(opening, text + at, min_u64(size - at, strlen(openings[i])));
        if (string_equal_ignoring_case(opening, openings[i]))
            return true;
    }
    return false;
}

const char *sniff_foreign_file(const void *start, size_t size) {
    size = min_u64(size, SNIFF_BYTES);
    if (size == 0)
        return "empty; download or copy it again";
    /* torch.save writes a zip whose first member is the pickle. */
    if (size > 2 && memcmp(start, "PK", 2) == 0 && bytes_find(start, size, "data.pkl", 8))
        return PICKLE;
    for (size_t i = 0; i < COUNT_OF(signatures); i++)
        if (size >= signatures[i].size && memcmp(start, signatures[i].bytes, signatures[i].size) == 0)
            return signatures[i].meaning;
    if (is_html(start, size))
        return "an HTML page, probably an error or a sign-in form; download the raw file again";
    return NULL;
}

bool check_not_foreign(const char *name, const void *start, size_t size, sluice_error *error) {
    const char *foreign = sniff_foreign_file(start, size);
    return !foreign || fail(error, SLUICE_E_FORMAT, "%s is %s", name, foreign);
}
