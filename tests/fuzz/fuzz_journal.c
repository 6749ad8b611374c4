/* A byte of flags, then a mask that is XORed onto the journal of a half-done conversion and gives its length.
 * The conversion is resumed. Unless the flags ask for checksums to be forged, it must give the same bytes. */
#include "base/hash.h"
#include "base/text_file.h"
#include "container/container.h"
#include "convert/journal.h"
#include "tests/fuzz/harness.h"

#define SOURCE "tests/fixtures/models/qwen3_moe"
enum { FORGE = 1, CUT_PARTIAL = 2 };
enum { HEADER_BYTES = 16 + sizeof(journal_key), RECORD_BYTES = sizeof(journal_entry) + sizeof(uint64_t) };

static byte_buffer whole, half_done, true_journal;

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    if (seed % 8 == 0)
        return LLVMFuzzerMutate(data, size, capacity);
    mutate_in_place(data, size);
    return size;
}

static byte_buffer contents_of(const char *name) {
    byte_buffer bytes;
    sluice_error error;
    assert_ok(file_read_all(fuzz_path(name), MAX_FUZZED_BYTES, &bytes, &error), &error);
    return bytes;
}

static bool convert(bool force, const sluice_monitor *monitor, sluice_convert_report *report,
                    sluice_error *error) {
    sluice_convert_options options = {
        .experts = "bf16", .trunk = "bf16", .alignment = 4 * KIB, .threads = 1, .force = force};
    return sluice_convert(SOURCE, fuzz_path("m.slab"), &options, monitor, report, error);
}

static bool take_the_name(void *context, const char *stage, uint64_t done, uint64_t total) {
    (void)context, (void)stage;
    if (total && done == total)
        fuzz_file("m.slab", "", 0);
    return true;
}

/* A conversion whose name is taken leaves a whole file and a full journal. Every other piece is then undone.
 */
static void prepare(void) {
    sluice_error error;
    assert_false(convert(false, &(sluice_monitor){.progress = take_the_name}, NULL, &error));
    whole = contents_of("m.slab.partial");
    half_done = contents_of("m.slab.partial");
    byte_buffer full = contents_of("m.slab.journal");
    container *file = container_open(fuzz_path("m.slab.partial"), &error);
    assert_ok(file, &error);
    size_t count;
    const piece *pieces = container_pieces(file, &count);
    assert_int_equal(full.size, HEADER_BYTES + count * RECORD_BYTES);
    buffer_append(&true_journal, full.data, HEADER_BYTES);
    for (const char *record = full.data + HEADER_BYTES; record < full.data + full.size;
         record += RECORD_BYTES) {
        journal_entry entry;
        memcpy(&entry, record, sizeof entry);
        if (entry.piece % 2)
            memset(half_done.data + pieces[entry.piece].offset, 0, pieces[entry.piece].size);
        else
            buffer_append(&true_journal, record, RECORD_BYTES);
    }
    container_close(file);
    buffer_free(&full);
}

/* Returns whether the header and the first record are as they were. */
static bool write_journal(const uint8_t *mask, size_t size, bool forge) {
    char *bytes = malloc(size + 1);
    for (size_t i = 0; i < size; i++)
        bytes[i] = (char)(mask[i] ^ (i < true_journal.size ? true_journal.data[i] : 0));
    for (size_t at = HEADER_BYTES; forge && at + RECORD_BYTES <= size; at += RECORD_BYTES) {
        uint64_t check = hash_seeded(bytes + at, sizeof(journal_entry), hash_bytes(bytes, HEADER_BYTES));
        memcpy(bytes + at + sizeof(journal_entry), &check, sizeof check);
    }
    fuzz_file("m.slab.journal", bytes, size);
    size_t start = HEADER_BYTES + RECORD_BYTES;
    bool starts_well = size >= start && memcmp(bytes, true_journal.data, start) == 0;
    free(bytes);
    return starts_well;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!whole.data)
        prepare();
    if (size == 0)
        return 0;
    bool forge = data[0] & FORGE, cut = data[0] & CUT_PARTIAL;
    bool starts_well = write_journal(data + 1, size - 1, forge);
    fuzz_file("m.slab.partial", half_done.data, half_done.size - cut);

    sluice_error error;
    sluice_convert_report report;
    assert_ok(convert(true, NULL, &report, &error), &error);
    assert_true(report.resumed_bytes <= report.output_bytes);
    assert_true(cut ? report.resumed_bytes == 0 : report.resumed_bytes > 0 || !starts_well);
    container *file = container_open(fuzz_path("m.slab"), &error);
    assert_ok(file, &error);
    container_close(file);
    byte_buffer result = contents_of("m.slab");
    assert_true(result.size == whole.size && (forge || memcmp(result.data, whole.data, whole.size) == 0));
    buffer_free(&result);
    return 0;
}
