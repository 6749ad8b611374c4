#include "tests/support/test.h"

#include <math.h>

#include "base/buffer.h"
#include "base/random.h"
#include "container/catalog.h"
#include "container/trunk.h"
#include "tests/support/random_container.h"
#include "tests/support/tamper.h"

enum { LAYERS = 3, EXPERTS = 4 };

static model_desc desc;
static container_spec spec;
static sluice_error error;
static const char *path;

static int write_model(void **state) {
    (void)state;
    static const spare_spec SPARE = {"model.layers.3.eh_proj.weight", WEIGHT_Q8, 2, 17, 70};
    small_description(&desc, LAYERS, EXPERTS, 2);
    desc.layers[0].ffn = FFN_DENSE;
    desc.layers[0].dense.width = 50;
    spec = small_spec(&desc);
    spec.sections[SECTION_CHAT_TEMPLATE] = (section_text){"{{ messages }}", 14};
    spec.sections[SECTION_GENERATION] = (section_text){"", 0};
    spec.spares = &SPARE;
    spec.spare_count = 1;
    path = scratch_path("model.slab");
    write_random_container(path, &spec, 1);
    return 0;
}

static container *open_model(void) {
    container *file = container_open(path, &error);
    assert_ok(file, &error);
    return file;
}

static superblock read_superblock(void) {
    superblock block;
    read_file_at(path, 0, &block, sizeof block);
    return block;
}

static void pieces_are_found_and_pass_their_checks(void **state) {
    (void)state;
    container *file = open_model();
    host_trunk trunk;
    assert_ok(trunk_map(file, &trunk, &error) && trunk_load(&trunk, 0, NULL, &error), &error);
    assert_null(container_slab(file, 0, 0));
    assert_null(container_slab(file, 1, EXPERTS));
    assert_null(container_slab(file, LAYERS, 0));
    assert_null(container_tensor(file, 0, ROLE_ROUTER));
    assert_null(trunk_matrix(&trunk, LAYERS, ROLE_QUERY).data);
    const piece *router = container_tensor(file, 2, ROLE_ROUTER), *slab = container_slab(file, 2, 1);
    assert_true(router->rows == EXPERTS && slab->layer == 2 && slab->expert == 1);
    assert_ok(container_check(file, router, trunk_matrix(&trunk, 2, ROLE_ROUTER).data, &error), &error);
    trunk_close(&trunk);

    uint8_t *bytes = malloc(slab->size);
    assert_non_null(bytes);
    assert_ok(container_read(file, slab->offset, bytes, slab->size, &error), &error);
    assert_ok(container_check(file, slab, bytes, &error), &error);
    bytes[slab->size - 1] = 1;
    assert_fails(container_check(file, slab, bytes, &error), &error, SLUICE_E_DAMAGED, "layer 2, expert 1");
    free(bytes);

    container_totals totals = container_totals_of(file),
                     predicted = predict_totals(&desc, &spec.types, spec.alignment);
    assert_memory_equal(&totals, &predicted, sizeof totals);
    assert_int_equal(totals.token_slabs, 2 * 2 * container_slab_layout(file)->bytes);
    container_close(file);
}

static void sections_inflate_within_their_limit(void **state) {
    (void)state;
    container *file = open_model();
    size_t size;
    char *text = container_section(file, SECTION_CHAT_TEMPLATE, 14, &size, &error);
    assert_string_equal(text, "{{ messages }}");
    free(text);
    text = container_section(file, SECTION_GENERATION, 14, &size, &error);
    assert_true(text && size == 0);
    free(text);
    assert_fails(container_section(file, SECTION_CHAT_TEMPLATE, 13, &size, &error), &error, SLUICE_E_LIMIT,
                 "13 bytes");
    assert_fails(container_section(file, SECTION_TOKENIZER, 99, &size, &error), &error, SLUICE_E_NOT_FOUND,
                 "tokenizer");
    flip_bit(path, find_entry(&container_catalog(file)->block, SECTION_CHAT_TEMPLATE)->offset + 12, 0);
    assert_fails(container_section(file, SECTION_CHAT_TEMPLATE, 14, &size, &error), &error, SLUICE_E_DAMAGED,
                 "chat_template");
    container_close(file);
}

static bool (*const PLACES[])(const container *, host_trunk *, sluice_error *) = {trunk_map, trunk_reserve};

static bool read_row(const host_trunk *trunk, uint32_t token, float *values) {
    float scratch[TILE_ROWS * 2 * GROUP_SIZE];
    return trunk_embedding_row(trunk, container_handle(trunk->file), token, scratch, values, &error);
}

static void embedding_rows_are_read_right_in_every_type(void **state) {
    (void)state;
    for (int variant = 0; variant < 4 * WEIGHT_TYPES; variant++) {
        spec.types.trunk = variant / 4;
        desc.tied_head = variant % 2;
        write_random_container(path, &spec, 2);
        container *file = open_model();
        host_trunk whole, trunk;
        assert_ok(trunk_map(file, &whole, &error) && PLACES[variant / 2 % 2](file, &trunk, &error) &&
                      trunk_load(&trunk, 0, NULL, &error),
                  &error);
        matrix mapped = trunk_matrix(&whole, NO_LAYER, ROLE_EMBEDDING);
        for (uint32_t token = 0; token < desc.vocab; token++) {
            float read[72], expected[72];
            assert_ok(read_row(&trunk, token, read), &error);
            matrix_read_row(&mapped, token, expected);
            assert_memory_equal(read, expected, sizeof read);
        }
        trunk_close(&whole);
        trunk_close(&trunk);
        container_close(file);
    }
}

static void an_embedding_row_is_checked_whenever_it_is_read(void **state) {
    (void)state;
    desc.vocab = (1 << 15) + 3;
    write_random_container(path, &spec, 3);
    container *file = open_model();
    const piece *embedding = container_tensor(file, NO_LAYER, ROLE_EMBEDDING);
    host_trunk trunk;
    assert_ok(trunk_reserve(file, &trunk, &error) && trunk_load(&trunk, 0, NULL, &error), &error);
    flip_bit(path, embedding->offset + embedding->size - 1, 0);
    float row[72];
    assert_fails(read_row(&trunk, desc.vocab - 1, row), &error, SLUICE_E_DAMAGED, "at token 32770");
    assert_ok(read_row(&trunk, desc.vocab - 4, row), &error);
    trunk_close(&trunk);
    container_close(file);
}

static void loading_the_trunk_leaves_the_embedding_on_disk(void **state) {
    (void)state;
    desc.vocab = 1 << 16;
    spec.types.trunk = WEIGHT_F32;
    write_random_container(path, &spec, 3);
    container *file = open_model();
    container_totals totals = container_totals_of(file);
    for (size_t place = 0; place < COUNT_OF(PLACES); place++) {
        host_trunk trunk;
        assert_ok(PLACES[place](file, &trunk, &error) && trunk_load(&trunk, 0, NULL, &error), &error);
        uint64_t while_open = os_resident_bytes();
        trunk_close(&trunk);
        assert_true(saturating_sub(while_open, os_resident_bytes()) < totals.resident + totals.embedding / 2);
    }
    container_close(file);
}

static bool trunk_loads(const container *file, size_t place, const sluice_monitor *monitor) {
    host_trunk trunk;
    bool ok =
        PLACES[place % COUNT_OF(PLACES)](file, &trunk, &error) && trunk_load(&trunk, 0, monitor, &error);
    trunk_close(&trunk);
    return ok;
}

static bool cancel(void *context, const char *stage, uint64_t done, uint64_t total) {
    (void)context, (void)stage;
    return done < total / 2;
}

static void a_damaged_trunk_is_named(void **state) {
    (void)state;
    container *file = open_model();
    assert_fails(trunk_loads(file, 0, &(sluice_monitor){.progress = cancel}), &error, SLUICE_E_CANCELLED, "");
    size_t count;
    for (const piece *tensor = container_pieces(file, &count); tensor->kind == PIECE_TENSOR; tensor++) {
        char name[PIECE_NAME_SIZE];
        flip_bit(path, tensor->offset + tensor->size - 1, 7);
        for (size_t place = 0; place < COUNT_OF(PLACES); place++)
            assert_fails(trunk_loads(file, place, NULL), &error, SLUICE_E_DAMAGED, piece_name(tensor, name));
        flip_bit(path, tensor->offset + tensor->size - 1, 7);
    }
    container_close(file);
}

static void a_wrong_size_is_refused_with_both_sizes(void **state) {
    (void)state;
    unsigned size = read_superblock().file_size;
    const unsigned sizes[] = {size + 1, size - 1, size / 2, BLOCK_BYTES};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        resize_file(path, sizes[i]);
        char *words = string_format("has %u bytes, but should have %u", sizes[i], size);
        assert_fails(container_open(path, &error), &error, SLUICE_E_DAMAGED, words);
        free(words);
    }
    resize_file(path, 100);
    assert_fails(container_open(path, &error), &error, SLUICE_E_DAMAGED, "truncated");
}

static void foreign_files_are_named(void **state) {
    (void)state;
    static const char BLANK[2 * BLOCK_BYTES];
    assert_fails(container_open(scratch_file("a", "GGUF\3\0\0\0", 8), &error), &error, SLUICE_E_FORMAT,
                 "GGUF");
    assert_fails(container_open(scratch_text("b", ""), &error), &error, SLUICE_E_FORMAT, "empty");
    assert_fails(container_open(scratch_text("c/d", "hello"), &error), &error, SLUICE_E_FORMAT,
                 "not a Sluice");
    assert_fails(container_open(scratch_path("c"), &error), &error, SLUICE_E_FORMAT, "folder");
    assert_fails(container_open(scratch_file("e", BLANK, sizeof BLANK), &error), &error, SLUICE_E_FORMAT,
                 "did not finish");
    assert_fails(container_open(scratch_path("f"), &error), &error, SLUICE_E_NOT_FOUND, "");
}

static void any_damage_to_the_superblock_is_called_damage(void **state) {
    (void)state;
    for (uint64_t offset = 0; offset < BLOCK_BYTES; offset += offset < 64 ? 1 : 7) {
        flip_bit(path, offset, offset % 8);
        assert_fails(container_open(path, &error), &error, SLUICE_E_DAMAGED, "superblock");
        flip_bit(path, offset, offset % 8);
    }
}

static void toggle_and_reseal(uint64_t offset, unsigned bit) {
    flip_bit(path, offset, bit);
    reseal_container(path);
}

static void newer_files_are_told_from_invalid_ones(void **state) {
    (void)state;
    superblock block = read_superblock();
    uint64_t tensor = find_entry(&block, ENTRY_TENSORS)->offset,
             slab = find_entry(&block, ENTRY_SLABS)->offset;
    const struct {
        uint64_t offset;
        unsigned bit;
        sluice_status status;
        const char *words;
    } CHANGES[] = {
        {offsetof(superblock, version), 2, SLUICE_E_UNSUPPORTED, "format 5"},
        {offsetof(superblock, required_features), 2, SLUICE_E_UNSUPPORTED, "0x4"},
        {offsetof(superblock, slab_types), 6, SLUICE_E_UNSUPPORTED, "weight type"},
        {tensor + offsetof(tensor_record, flags), 0, SLUICE_E_UNSUPPORTED, "flag"},
        {offsetof(superblock, entry_count), 7, SLUICE_E_FORMAT, "entry count"},
        {offsetof(superblock, entries[0].kind), 4, SLUICE_E_FORMAT, "no description"},
        {offsetof(superblock, entries[0].inflated_size) + 5, 0, SLUICE_E_LIMIT, "description"},
        {offsetof(superblock, entries[0].inflated_size) + 2, 0, SLUICE_E_FORMAT, "too short"},
        {offsetof(superblock, entries[1].kind), 2, SLUICE_OK, "a section of an unknown kind"},
        {offsetof(superblock, optional_features), 5, SLUICE_OK, "a feature that may be ignored"},
        {tensor + offsetof(tensor_record, layer), 0, SLUICE_E_FORMAT, "repeated"},
        {tensor + offsetof(tensor_record, columns), 0, SLUICE_E_FORMAT, "shape"},
        {tensor + offsetof(tensor_record, offset) + 7, 7, SLUICE_E_FORMAT, "misplaced"},
        {slab + offsetof(slab_record, expert), 0, SLUICE_E_FORMAT, "misplaced"},
    };
    for (size_t i = 0; i < COUNT_OF(CHANGES); i++) {
        toggle_and_reseal(CHANGES[i].offset, CHANGES[i].bit);
        if (CHANGES[i].status == SLUICE_OK)
            container_close(open_model());
        else
            assert_fails(container_open(path, &error), &error, CHANGES[i].status, CHANGES[i].words);
        toggle_and_reseal(CHANGES[i].offset, CHANGES[i].bit);
    }
}

/* With its checksums made to fit, a changed file must be refused or else be safe to use. */
static void resealed_changes_never_lead_out_of_bounds(void **state) {
    (void)state;
    superblock block = read_superblock();
    uint64_t end = find_entry(&block, ENTRY_SPARES)->offset + sizeof(spare_record), refused = 0;
    size_t used = offsetof(superblock, entries) + block.entry_count * sizeof(directory_entry);
    random_state generator = {4};
    for (int trial = 0; trial < 1500; trial++) {
        uint64_t offset = trial % 2 ? random_below(&generator, used)
                                    : BLOCK_BYTES + random_below(&generator, end - BLOCK_BYTES);
        unsigned bit = random_below(&generator, 8);
        toggle_and_reseal(offset, bit);
        container *file = container_open(path, &error);
        refused += !file || !trunk_loads(file, trial / 2, NULL);
        container_close(file);
        toggle_and_reseal(offset, bit);
    }
    assert_true(refused > 750);
    container_close(open_model());
}

static void slabs_lie_beyond_2_and_4_gib(void **state) {
    (void)state;
    spec.spare_count = 0;
    for (uint64_t border = 2 * GIB; border <= 4 * GIB; border += 2 * GIB) {
        write_random_container(path, &spec, 5);
        move_slabs(path, border - BLOCK_BYTES);
        container *file = open_model();
        assert_true(container_slab(file, 1, 1)->offset > border);
        for (uint32_t expert = 0; expert < EXPERTS; expert++) {
            const piece *slab = container_slab(file, 1, expert);
            void *bytes = malloc(slab->size);
            assert_ok(container_read(file, slab->offset, bytes, slab->size, &error), &error);
            assert_ok(container_check(file, slab, bytes, &error), &error);
            free(bytes);
        }
        container_close(file);
    }
}

static void assert_heat(const container *file, float expected, uint64_t expected_generation) {
    float heat[LAYERS * EXPERTS];
    uint64_t generation;
    assert_ok(container_read_heat(file, heat, &generation, &error), &error);
    assert_true(heat[LAYERS * EXPERTS - 1] == expected);
    assert_int_equal(generation, expected_generation);
}

static bool write_heat(const container *file, float last) {
    return container_write_heat(file, (float[LAYERS * EXPERTS]){[LAYERS * EXPERTS - 1] = last}, &error);
}

static void a_torn_manifest_falls_back_to_the_older_heat(void **state) {
    (void)state;
    container *file = open_model();
    uint64_t identity = container_identity(file);
    uint64_t slots = find_entry(&container_catalog(file)->block, ENTRY_MANIFEST)->offset;
    assert_heat(file, 0, 0);
    assert_true(write_heat(file, 10) && write_heat(file, 20) && write_heat(file, 30));
    assert_heat(file, 30, 3);
    assert_fails(write_heat(file, NAN), &error, SLUICE_E_ARGUMENT, "finite");
    container_close(file);

    flip_bit(path, slots + BLOCK_BYTES + 20, 1);
    file = open_model();
    assert_int_equal(container_identity(file), identity);
    assert_heat(file, 20, 2);
    assert_ok(write_heat(file, 40), &error);
    assert_heat(file, 40, 3);
    flip_bit(path, slots + BLOCK_BYTES + 20, 1);
    assert_heat(file, 20, 2);
    flip_bit(path, slots, 1);
    assert_heat(file, 0, 0);
    container_close(file);
}

static void heat_never_goes_into_another_model(void **state) {
    (void)state;
    container *file = open_model();
    toggle_and_reseal(offsetof(superblock, optional_features), 0);
    assert_fails(write_heat(file, 1), &error, SLUICE_E_DAMAGED, "replaced");
    container_close(file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(pieces_are_found_and_pass_their_checks, write_model),
        cmocka_unit_test_setup(sections_inflate_within_their_limit, write_model),
        cmocka_unit_test_setup(embedding_rows_are_read_right_in_every_type, write_model),
        cmocka_unit_test_setup(an_embedding_row_is_checked_whenever_it_is_read, write_model),
        cmocka_unit_test_setup(loading_the_trunk_leaves_the_embedding_on_disk, write_model),
        cmocka_unit_test_setup(a_damaged_trunk_is_named, write_model),
        cmocka_unit_test_setup(a_wrong_size_is_refused_with_both_sizes, write_model),
        cmocka_unit_test(foreign_files_are_named),
        cmocka_unit_test_setup(any_damage_to_the_superblock_is_called_damage, write_model),
        cmocka_unit_test_setup(newer_files_are_told_from_invalid_ones, write_model),
        cmocka_unit_test_setup(resealed_changes_never_lead_out_of_bounds, write_model),
        cmocka_unit_test_setup(slabs_lie_beyond_2_and_4_gib, write_model),
        cmocka_unit_test_setup(a_torn_manifest_falls_back_to_the_older_heat, write_model),
        cmocka_unit_test_setup(heat_never_goes_into_another_model, write_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
