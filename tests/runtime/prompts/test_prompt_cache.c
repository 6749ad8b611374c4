/* The prompt cache on disk, seen through sessions. Opening a model again stands for a restart. */
#include "tests/support/test.h"

#include <stdio.h>

#include "base/path.h"
#include "base/random.h"
#include "base/text_file.h"
#include "runtime/prompts/space.h"
#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

enum { WINDOW = 100, CONTEXT = 4 * KV_PAGE, PROMPT = 2 * KV_PAGE + 43, MAX_FILES = 64 };
enum { PLAIN, WINDOWED, ONLY_WINDOWS, LATENT, HYBRID, KINDS };

static const char *paths[KINDS];
static sluice_model *references[KINDS];
static sluice_error error;

/* ---- A slow model and a drive under control ---- */

static const char *parent, *folder;
static double token_seconds, file_seconds;
static uint32_t note_count;
static char last_note[sizeof error.message];
static _Atomic bool drive_is_full, drive_hangs, cannot_open;

WRAPPER(void, prompt_cache_time_pass, sluice_model *model, uint32_t rows, double seconds) {
    (void)seconds;
    __real_prompt_cache_time_pass(model, rows, rows * token_seconds);
}

WRAPPER(void, drive_note, prompt_folder *place, drive_direction direction, uint64_t bytes, double seconds) {
    (void)seconds;
    __real_drive_note(place, direction, bytes, file_seconds);
}

WRAPPER(bool, os_write, os_file *file, uint64_t offset, const void *data, size_t size,
        sluice_error *problem) {
    while (drive_hangs)
        os_sleep(100 * 1000);
    return drive_is_full && offset ? fail(problem, SLUICE_E_IO, "the drive is full")
                                   : __real_os_write(file, offset, data, size, problem);
}

WRAPPER(bool, os_free_space, const char *path, uint64_t *bytes, sluice_error *problem) {
    (void)path, (void)problem;
    *bytes = drive_is_full ? 0 : 100 * GIB;
    return true;
}

WRAPPER(os_file *, folder_open_file, const prompt_folder *place, const char *name, os_open_mode mode,
        sluice_error *problem) {
    if (!cannot_open)
        return __real_folder_open_file(place, name, mode, problem);
    error_set(problem, SLUICE_E_IO, "too many open files");
    return NULL;
}

/* Flushing would take most of the time. */
WRAPPER(bool, os_sync, os_file *file, sluice_error *problem) {
    (void)file, (void)problem;
    return true;
}

static void keep_note(void *context, const char *line) {
    (void)context;
    bool is_only_slow = strstr(line, "waiting") && !drive_hangs; /* on a busy machine */
    if (is_only_slow)
        return;
    note_count++;
    drive_hangs = false;
    snprintf(last_note, sizeof last_note, "%s", line);
}

static int use_new_folder(void **state) {
    (void)state;
    static uint32_t count;
    char name[32];
    snprintf(name, sizeof name, "cache%u", ++count);
    parent = scratch_path(name);
    snprintf(name, sizeof name, "cache%u/prompts", count);
    folder = scratch_path(name);
    token_seconds = 0.05;
    file_seconds = note_count = 0;
    drive_is_full = drive_hangs = cannot_open = false;
    return 0;
}

static void add_kind(uint32_t kind, model_desc *desc) {
    desc->context = CONTEXT;
    for (layer_desc *layer = desc->layers; layer < desc->layers + desc->layer_count; layer++) {
        layer->attention.head_dim = 16;
        layer->latent.kv_rank = 32;
    }
    char name[] = {(char)('a' + kind), 0};
    paths[kind] = write_small_model(name, desc);
    references[kind] = open_test_model(paths[kind], (sluice_options){.threads = 1});
}

static int set_up(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, 2, 4, 2);
    add_kind(PLAIN, &desc);
    desc.layers[0].window = WINDOW;
    add_kind(WINDOWED, &desc);
    desc.layers[1].window = KV_PAGE + WINDOW;
    add_kind(ONLY_WINDOWS, &desc);
    small_description(&desc, 4, 4, 2);
    add_every_block(&desc);
    desc.layers[1].window = WINDOW;
    add_kind(HYBRID, &desc);
    desc.layers[0] = desc.layers[2];
    desc.layers[1] = desc.layers[3];
    desc.layer_count = 2;
    add_kind(LATENT, &desc);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    for (uint32_t kind = 0; kind < KINDS; kind++)
        sluice_model_close(references[kind]);
    return 0;
}

/* ---- Running ---- */

static sluice_session *start_with(uint32_t kind, sluice_options options, uint64_t limit) {
    options.threads = 1;
    options.monitor.note = keep_note;
    sluice_model *model = open_test_model(paths[kind], options);
    assert_ok(sluice_model_use_prompt_cache(model, parent, limit, &error), &error);
    return new_session(model);
}

static sluice_session *start(uint32_t kind) {
    return start_with(kind, (sluice_options){0}, GIB);
}

static sluice_prompt_cache_stats settle(sluice_session *session) {
    while (prompt_cache_await(session->model))
        continue;
    return sluice_model_prompt_cache_stats(session->model);
}

static void stop(sluice_session *session) {
    sluice_model_close(session->model);
}

/* Returns how many tokens were reused. */
static size_t prefill(sluice_session *session, const int32_t *ids, size_t count) {
    size_t reused;
    assert_ok(sluice_session_prefill(session, ids, count, &reused, NULL, &error), &error);
    return reused;
}

static size_t run_unchecked(sluice_session *session, const int32_t *ids, size_t count) {
    size_t reused = prefill(session, ids, count);
    stop(session);
    return reused;
}

static size_t run(uint32_t kind, const int32_t *ids, size_t count) {
    sluice_session *session = start(kind);
    size_t reused = prefill(session, ids, count);
    if (reused)
        assert_like_fresh(session, references[kind], 0);
    stop(session);
    return reused;
}

/* The first story, with another one from `shared` on. Valid until the next call. */
static int32_t *parting_at(uint32_t shared, uint32_t other) {
    static int32_t ids[CONTEXT];
    memcpy(ids, story_ids(other), sizeof ids);
    memcpy(ids, story_ids(0), shared * sizeof *ids);
    ids[shared] = (story_ids(0)[shared] + (int32_t)other) % 100;
    return ids;
}

typedef struct {
    const char *paths[MAX_FILES]; /* in order of their names */
    size_t count;
    uint64_t bytes;
} file_list;

/* All but the lock. */
static file_list list_files(void) {
    os_listing listing;
    file_list files = {0};
    assert_ok(os_list_folder(folder, &listing, &error), &error);
    for (size_t i = 0; i < listing.count; i++) {
        char name[160];
        os_info info;
        if (strcmp(listing.names[i], "lock") == 0)
            continue;
        snprintf(name, sizeof name, "%s/prompts/%s", path_name(parent), listing.names[i]);
        assert_true(files.count < MAX_FILES && os_path_info(scratch_path(name), &info));
        files.paths[files.count++] = scratch_path(name);
        files.bytes += info.size;
    }
    os_listing_free(&listing);
    return files;
}

static byte_buffer contents_of(const char *path) {
    byte_buffer bytes;
    assert_ok(file_read_all(path, GIB, &bytes, &error), &error);
    return bytes;
}

/* ---- Reuse ---- */

static void every_kind_of_state_comes_back_bit_for_bit(void **state) {
    (void)state;
    for (uint32_t kind = 0; kind < KINDS; kind++) {
        assert_int_equal(run(kind, story_ids(0), PROMPT), 0);
        assert_int_equal(run(kind, story_ids(0), PROMPT), PROMPT - (kind == HYBRID ? REWRITTEN_TOKENS : 1));
        assert_int_equal(run(kind, parting_at(PROMPT - 3, 1), PROMPT + 9),
                         PROMPT - (kind == HYBRID ? REWRITTEN_TOKENS : 3));
    }
    assert_int_equal(note_count, 0);
}

static void so_does_a_cache_in_q8(void **state) {
    (void)state;
    enum { LENGTH = KV_PAGE + 43 };
    sluice_options options = {.kv = SLUICE_KV_Q8, .threads = 1};
    run(HYBRID, story_ids(0), 50);
    assert_int_equal(run_unchecked(start_with(HYBRID, options, GIB), story_ids(0), LENGTH), 0);
    sluice_session *session = start_with(HYBRID, options, GIB);
    assert_int_equal(prefill(session, story_ids(0), LENGTH), LENGTH - REWRITTEN_TOKENS);
    assert_like_fresh(session, session->model, 0);
    stop(session);
}

static void a_session_keeps_what_it_has_and_reads_the_rest(void **state) {
    (void)state;
    for (uint32_t kind = 0; kind < KINDS; kind++) {
        sluice_session *session = start(kind);
        feed_story(session, 0, KV_PAGE + 5);
        run(kind, story_ids(0), PROMPT); /* in another process, meanwhile */
        size_t reused = prefill(session, story_ids(0), PROMPT + 1);
        assert_in_range(reused, PROMPT - REWRITTEN_TOKENS, PROMPT);
        assert_int_equal(settle(session).restored_tokens, reused - (KV_PAGE + 5));
        assert_like_fresh(session, references[kind], 0);
        stop(session);
    }
}

/* Its last page of the window is then too old to be read, and must not pass for whole. */
static void a_page_that_a_restore_leaves_unfinished_is_let_go(void **state) {
    (void)state;
    const uint32_t kinds[] = {WINDOWED, ONLY_WINDOWS, HYBRID};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        sluice_session *session = start(kinds[i]);
        prefill(session, story_ids(0), 100);
        settle(session);
        run_unchecked(start(kinds[i]), story_ids(0), 900);
        assert_in_range(prefill(session, story_ids(0), 930), 900 - REWRITTEN_TOKENS, 900);
        settle(session);
        prefill(session, parting_at(200, 1), 210);
        assert_like_fresh(session, references[kinds[i]], 0);
        stop(session);
        assert_true(run(kinds[i], parting_at(150, 2), 160) > 0);
    }
}

static bool stop_restoring(void *context, const char *task, uint64_t done, uint64_t total) {
    (void)context, (void)total;
    return !strstr(task, "cache") || done < KV_PAGE;
}

static void a_restore_can_be_cancelled_and_a_passing_failure_removes_nothing(void **state) {
    (void)state;
    run(PLAIN, story_ids(0), PROMPT);
    sluice_session *session = start(PLAIN);
    sluice_monitor monitor = {.progress = stop_restoring};
    assert_false(sluice_session_prefill(session, story_ids(0), PROMPT, NULL, &monitor, &error));
    assert_true(error.status == SLUICE_E_CANCELLED && session_length(session) == 0);
    token_seconds = 0; /* so nothing is written */
    cannot_open = true;
    assert_int_equal(run_unchecked(session, story_ids(0), PROMPT), 0);
    cannot_open = false;
    assert_int_equal(run(PLAIN, story_ids(0), PROMPT), PROMPT - 1);
}

static void the_likest_of_many_pages_is_found(void **state) {
    (void)state;
    enum { OPENING = 45, LENGTH = 100, CONVERSATIONS = 40 };
    sluice_session *session = start(PLAIN);
    for (int32_t round = 0; round < 2; round++) {
        for (int32_t i = 0; i < CONVERSATIONS; i++) {
            int32_t *ids = parting_at(OPENING, 1);
            ids[OPENING] = i;
            ids[LENGTH - 5] = round;
            sluice_session_clear(session);
            assert_int_equal(prefill(session, ids, LENGTH - round), round ? LENGTH - 5 : i ? OPENING : 0);
            settle(session);
        }
    }
    stop(session);
}

static void a_turn_writes_only_what_it_adds(void **state) {
    (void)state;
    sluice_session *session = start(PLAIN);
    uint64_t page_bytes = entry_file_bytes(session->kv.cache->layout, KV_FULL_PAGE, CONTEXT), written = 0;
    for (uint32_t length = 100; length <= CONTEXT; length += 100) {
        prefill(session, story_ids(0), length);
        assert_in_range(settle(session).written_bytes - written, 1, page_bytes * 3 / 2);
        written = settle(session).written_bytes;
        assert_int_equal(list_files().count, kv_pages_for(length));
    }
    stop(session);
}

static void a_reply_is_stored_when_its_session_is_given_back(void **state) {
    (void)state;
    sluice_session *own = start(HYBRID);
    sluice_session *session = sluice_model_borrow_session(own->model, story_ids(0), 50, &error);
    assert_ok(session, &error);
    prefill(session, story_ids(0), 50);
    feed_story(session, 0, 30);
    sluice_session_give_back(session);
    stop(own);
    assert_int_equal(run(HYBRID, story_ids(0), 90), 80);
    assert_int_equal(run(HYBRID, parting_at(55, 1), 90), 50 - REWRITTEN_TOKENS);
}

static bool stop_late(void *context, const char *task, uint64_t done, uint64_t total) {
    (void)context, (void)task;
    return done < total * 9 / 10;
}

static void a_long_prompt_is_stored_as_it_goes(void **state) {
    (void)state;
    sluice_session *session = start_with(HYBRID, (sluice_options){.batch = 100}, GIB);
    sluice_monitor monitor = {.progress = stop_late};
    assert_false(sluice_session_prefill(session, story_ids(0), 400, NULL, &monitor, &error));
    stop(session);
    assert_int_equal(run(HYBRID, story_ids(0), 400), 300);
}

/* ---- What must not be reused or stored ---- */

static void other_settings_share_nothing(void **state) {
    (void)state;
    const int32_t *ids = story_ids(0);
    run(PLAIN, ids, 50);
    assert_int_equal(run(WINDOWED, ids, 50), 0);
    assert_int_equal(run_unchecked(start_with(PLAIN, (sluice_options){.kv = SLUICE_KV_F32}, GIB), ids, 50),
                     0);
    bool is_plain = strcmp(references[PLAIN]->info.kernels, "plain") == 0;
    assert_int_equal(run_unchecked(start_with(PLAIN, (sluice_options){.kernels = "plain"}, GIB), ids, 50),
                     is_plain ? 49 : 0);
    sluice_session *session = start(PLAIN);
    assert_ok(sluice_model_set_routing(session->model, SLUICE_ROUTING_CACHED, &error), &error);
    assert_int_equal(run_unchecked(session, ids, 50), 0);
    sluice_options harmless = {.context = KV_PAGE, .batch = 7, .io = SLUICE_IO_BUFFERED};
    assert_int_equal(run_unchecked(start_with(PLAIN, harmless, GIB), ids, 50), 49);
}

static void state_of_unknown_origin_is_not_stored(void **state) {
    (void)state;
    sluice_session *session = start(PLAIN);
    assert_ok(sluice_model_set_routing(session->model, SLUICE_ROUTING_CACHED, &error), &error);
    feed_story(session, 0, 1);
    assert_ok(sluice_model_set_routing(session->model, SLUICE_ROUTING_EXACT, &error), &error);
    prefill(session, story_ids(0), 50);
    assert_int_equal(settle(session).written_bytes, 0);

    sluice_session *loaded = new_session(session->model);
    const char *path = scratch_path("saved");
    assert_ok(sluice_session_save(session, path, NULL, &error) &&
                  sluice_session_load(loaded, path, NULL, &error),
              &error);
    prefill(loaded, story_ids(0), 100);
    assert_int_equal(settle(session).written_bytes, 0);
    prefill(loaded, story_ids(1), 100);
    assert_true(settle(session).written_bytes > 0);
    stop(session);
}

static void an_entry_holds_nothing_of_tokens_that_were_cut(void **state) {
    byte_buffer entries[2];
    for (uint32_t cut = 0; cut < 2; cut++) {
        use_new_folder(state);
        sluice_session *session = start(PLAIN);
        feed_story(session, 0, 10);
        if (cut)
            feed_story(session, 1, 100);
        run_unchecked(session, story_ids(0), 43);
        entries[cut] = contents_of(list_files().paths[0]);
    }
    assert_int_equal(entries[0].size, entries[1].size);
    assert_memory_equal(entries[0].data, entries[1].data, entries[0].size);
    buffer_free(&entries[0]);
    buffer_free(&entries[1]);
}

static void nothing_is_written_unless_it_is_asked_for_and_pays(void **state) {
    (void)state;
    run_unchecked(start_with(PLAIN, (sluice_options){0}, 0), story_ids(0), 50);
    token_seconds = 0.001;
    run(PLAIN, story_ids(0), 50);
    assert_int_equal(os_path_kind(parent), OS_MISSING);

    token_seconds = 0.01;
    file_seconds = 1000;
    sluice_session *session = start(PLAIN);
    prefill(session, story_ids(0), PROMPT);
    settle(session);
    run_unchecked(session, story_ids(1), PROMPT);
    assert_int_equal(list_files().count, 1); /* which showed how slow the drive is */
}

/* ---- Damage ---- */

typedef enum { FLIP_HEADER, FLIP_TOKEN, FLIP_STATE, CUT_SHORT, SWAP, DAMAGES } damage;

static void spoil(const char *path, damage how, const char *other) {
    byte_buffer bytes = contents_of(how == SWAP ? other : path);
    const size_t places[] = {[FLIP_HEADER] = 9, [FLIP_TOKEN] = 40, [FLIP_STATE] = bytes.size - 100};
    if (how <= FLIP_STATE)
        bytes.data[places[how]] ^= 1;
    assert_ok(file_write_atomically(path, bytes.data, bytes.size - (how == CUT_SHORT), &error), &error);
    buffer_free(&bytes);
}

static void a_damaged_or_foreign_entry_is_dropped_and_written_anew(void **state) {
    enum { LENGTH = 40, WHOLE = LENGTH - REWRITTEN_TOKENS };
    run(HYBRID, story_ids(1), LENGTH);
    file_list foreign = list_files(); /* whole, and of the same sizes */
    use_new_folder(state);
    run(HYBRID, story_ids(0), LENGTH);
    file_list files = list_files();
    assert_int_equal(files.count, 3);
    for (size_t i = 0; i < files.count * DAMAGES; i++) {
        note_count = 0;
        spoil(files.paths[i / DAMAGES], i % DAMAGES, foreign.paths[i / DAMAGES]);
        assert_int_equal(run(HYBRID, story_ids(0), LENGTH), 0);
        assert_true(note_count == 1 && strstr(last_note, path_name(files.paths[i / DAMAGES])));
        assert_int_equal(run(HYBRID, story_ids(0), LENGTH), WHOLE);
    }
}

static void the_pages_before_a_damaged_one_are_used(void **state) {
    (void)state;
    run(PLAIN, story_ids(0), PROMPT);
    file_list files = list_files();
    spoil(files.paths[1], FLIP_STATE, NULL);
    spoil(files.paths[2], FLIP_STATE, NULL);
    assert_int_equal(run(PLAIN, story_ids(0), PROMPT), KV_PAGE);
    assert_int_equal(run(PLAIN, story_ids(0), PROMPT), PROMPT - 1);
}

/* ---- Space ---- */

static uint64_t room_for_pages(uint64_t count) {
    return count *
           round_up(entry_file_bytes(references[PLAIN]->cache.layout, KV_FULL_PAGE, CONTEXT), 4 * KIB);
}

static size_t run_within(uint64_t pages, uint32_t story, size_t count) {
    size_t reused =
        run_unchecked(start_with(PLAIN, (sluice_options){0}, room_for_pages(pages)), story_ids(story), count);
    assert_in_range(list_files().bytes, 0, room_for_pages(pages));
    return reused;
}

static void what_was_used_longest_ago_goes_first_and_from_its_end(void **state) {
    (void)state;
    enum { LENGTH = 2 * KV_PAGE };
    run_within(5, 0, LENGTH);
    run_within(5, 1, LENGTH);
    assert_int_equal(run_within(5, 0, LENGTH), LENGTH - 1);
    run_within(5, 2, LENGTH);
    assert_int_equal(run_within(5, 0, LENGTH), LENGTH - 1);
    assert_int_equal(run_within(5, 1, LENGTH), KV_PAGE);
    assert_int_equal(run_within(1, 1, LENGTH), LENGTH - 1);
}

static void a_prompt_past_the_limit_keeps_its_beginning(void **state) {
    (void)state;
    run_within(2, 0, CONTEXT);
    assert_int_equal(run_within(2, 0, CONTEXT), 2 * KV_PAGE);
    assert_int_equal(note_count, 0);
}

static void only_entries_and_their_drafts_are_removed(void **state) {
    (void)state;
    static const char OLD[64 * KIB];
    const char *names[] = {"mine.kv", "p1-mine.kv.partial", "x9-0123456789abcdef-of-another-build.kv",
                           "p9-0123456789abcdef-killed.kv.partial"};
    const char *files[COUNT_OF(names)];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char name[64];
        snprintf(name, sizeof name, "%s/prompts/%s", path_name(parent), names[i]);
        files[i] = scratch_file(name, OLD, sizeof OLD);
    }
    run_unchecked(start_with(PLAIN, (sluice_options){0}, room_for_pages(1)), story_ids(0), KV_PAGE);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        assert_int_equal(os_path_kind(files[i]), i < 2 ? OS_REGULAR : OS_MISSING);
}

static void a_full_drive_gets_one_note_and_is_tried_again(void **state) {
    const uint64_t limits[] = {GIB, SLUICE_PROMPT_CACHE_AUTO};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        use_new_folder(state);
        drive_is_full = true;
        sluice_session *session = start_with(PLAIN, (sluice_options){0}, limits[i]);
        for (uint32_t length = 50; length <= 150; length += 50)
            prefill(session, story_ids(0), length);
        assert_true(settle(session).written_bytes == 0 && list_files().count == 0);
        assert_true(note_count == 1 && strstr(last_note, i ? "free space" : "the drive is full"));
        drive_is_full = false;
        run_unchecked(session, story_ids(0), 200);
        assert_int_equal(run(PLAIN, story_ids(0), 200), 199);
    }
}

/* ---- Behind the work ---- */

static void the_model_carries_on_while_the_drive_hangs(void **state) {
    (void)state;
    sluice_session *session = start(HYBRID), *earlier = new_session(session->model);
    feed_story(earlier, 1, 10);
    drive_hangs = true;
    prefill(session, story_ids(0), 100);
    sluice_session_free(earlier); /* so the blocks move */
    feed_story(session, 1, 20);
    prefill(session, story_ids(2), 30);
    assert_int_equal(sluice_model_prompt_cache_stats(session->model).pending, 2);
    stop(session); /* which says why it takes long, and that ends the hang */
    assert_true(note_count == 1 && strstr(last_note, "waiting"));
    assert_int_equal(run(HYBRID, story_ids(0), 100), 100 - REWRITTEN_TOKENS);
}

/* As a GPU does: the block's bytes are elsewhere until they are asked for. */
static bool write_back(void *context, kv_block *block, sluice_error *problem) {
    (void)problem;
    memcpy(block->host, block->device, kv_block_bytes(context, block->kind));
    free(block->device);
    block->device = NULL;
    block->device_is_ahead = false;
    return true;
}

static void move_to_device(const kv_layout *layout, kv_block *block) {
    uint64_t bytes = kv_block_bytes(layout, block->kind);
    assert_non_null(block->device = malloc(bytes));
    memcpy(block->device, block->host, bytes);
    memset(block->host, 0, bytes);
    block->device_is_ahead = true;
}

static void blocks_that_a_device_holds_are_fetched_first(void **state) {
    (void)state;
    sluice_session *session = start(HYBRID);
    prefill(session, story_ids(0), 20);
    settle(session);
    feed_story(session, 0, KV_PAGE);
    kv_cache *cache = session->kv.cache;
    cache->device = (kv_device){write_back, .context = (void *)cache->layout};
    move_to_device(cache->layout, session->kv.state);
    for (size_t i = 0; i < 4; i++)
        move_to_device(cache->layout, session->kv.pages[i % 2][i / 2]);
    prompt_cache_store(session);
    stop(session);
    assert_int_equal(run(HYBRID, story_ids(0), KV_PAGE + 30), KV_PAGE + 20);
}

static void random_use_keeps_every_bit_within_the_budget(void **state) {
    (void)state;
    sluice_session *session = start_with(HYBRID, (sluice_options){.context = 2 * KV_PAGE, .batch = 100}, MIB);
    sluice_model *model = session->model;
    sluice_session_free(session);
    model->budget.room =
        model->budget.full_session + model->budget.scratch + store_minimum_budget(model->file) + 3 * MIB;
    exercise_sessions(model, (exercise_plan){references[HYBRID], .steps = 50, .seed = 3});
    assert_true(sluice_model_prompt_cache_stats(model).written_bytes > 0);
    sluice_model_close(model);
}

/* ---- Messages ---- */

enum { MESSAGE = 30, USER = 97, ASSISTANT = 98, TOOL = 99, MESSAGES = 23 };

/* A system prompt, a question, and then a tool loop, in which message `edited` and those after it differ. */
static const int32_t *tool_loop(uint32_t edited) {
    int32_t *ids = parting_at(edited * MESSAGE + 2, 1);
    for (uint32_t at = 0; at < CONTEXT; at++)
        ids[at] %= USER;
    for (uint32_t message = 1; message < MESSAGES; message++) {
        ids[message * MESSAGE] = message % 2 ? USER : ASSISTANT;
        ids[message * MESSAGE + 1] = message % 2 && message > 1 ? TOOL : 0;
    }
    return ids;
}

static sluice_session *start_chat(uint32_t kind, uint64_t limit) {
    sluice_session *session = start_with(kind, (sluice_options){0}, limit);
    boundaries_set_headers(session->model,
                           &(message_headers){{{USER}, 1}, {{ASSISTANT}, 1}, {{USER, TOOL}, 2}});
    return session;
}

static void state_is_kept_where_messages_begin(void **state) {
    (void)state;
    for (uint64_t restarts = 0; restarts < 2; restarts++) {
        sluice_session *session = start_chat(HYBRID, restarts * GIB);
        prefill(session, tool_loop(MESSAGES), MESSAGES * MESSAGE);
        for (uint32_t edited = 11; edited < MESSAGES; edited -= 5) {
            if (restarts) {
                stop(session);
                session = start_chat(HYBRID, GIB);
            }
            assert_int_equal(prefill(session, tool_loop(edited), (edited + 1) * MESSAGE), edited * MESSAGE);
            assert_like_fresh(session, references[HYBRID], 0);
        }
        stop(session);
    }
}

/* Every later message saves more tokens than those two, and there is memory for only four checkpoints. */
static void a_tool_loop_does_not_push_out_its_own_start(void **state) {
    (void)state;
    const uint32_t kinds[] = {HYBRID, WINDOWED};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        sluice_session *session = start_chat(kinds[i], 0);
        sluice_model *model = session->model;
        model->more_reserved = -(int64_t)model->budget.room;
        model->budget.room = 0;
        for (uint32_t messages = 2; messages < MESSAGES; messages += 2)
            prefill(session, tool_loop(MESSAGES), messages * MESSAGE + 3);
        assert_int_equal(kv_checkpoint_count(&session->kv), 4);
        for (uint32_t edited = 2; edited > 0; edited--)
            assert_in_range(prefill(session, tool_loop(edited), 3 * MESSAGE), edited * MESSAGE,
                            edited * MESSAGE + 2);
        assert_like_fresh(session, references[kinds[i]], 0);
        stop(session);
    }
}

static uint32_t steps = 12;

/* Two processes ask for prompts that begin alike and part anywhere, write a little, and restart now and then.
 */
static void random_conversations_keep_every_bit(void **state) {
    for (uint32_t kind = WINDOWED; kind < KINDS; kind++) {
        use_new_folder(state);
        random_state random = {kind};
        uint64_t limit = room_for_pages(60), restored = 0;
        sluice_session *sessions[] = {start_chat(kind, limit), start_chat(kind, limit)};
        for (uint32_t step = 0; step < steps; step++) {
            sluice_session **session = &sessions[random_below(&random, 2)];
            if (random_below(&random, 4) == 0) {
                stop(*session);
                *session = start_chat(kind, limit);
            }
            uint32_t length = 1 + (uint32_t)random_below(&random, CONTEXT - 20);
            prefill(*session, tool_loop(1 + (uint32_t)random_below(&random, CONTEXT / MESSAGE - 1)), length);
            feed_story(*session, 2, 1 + (uint32_t)random_below(&random, 10));
            assert_like_fresh(*session, references[kind], 0);
            prompt_cache_store(*session);
            restored += settle(*session).restored_tokens;
        }
        assert_true(restored > 0);
        stop(sessions[0]);
        stop(sessions[1]);
    }
    assert_int_equal(note_count, 0);
}

#define TEST(name) cmocka_unit_test_setup(name, use_new_folder)

/* An argument is the number of random steps. */
int main(int argc, char **argv) {
    steps = argc > 1 ? (uint32_t)strtoul(argv[1], NULL, 10) : steps;
    const struct CMUnitTest tests[] = {
        TEST(every_kind_of_state_comes_back_bit_for_bit),
        TEST(so_does_a_cache_in_q8),
        TEST(a_session_keeps_what_it_has_and_reads_the_rest),
        TEST(a_page_that_a_restore_leaves_unfinished_is_let_go),
        TEST(a_restore_can_be_cancelled_and_a_passing_failure_removes_nothing),
        TEST(the_likest_of_many_pages_is_found),
        TEST(a_turn_writes_only_what_it_adds),
        TEST(a_reply_is_stored_when_its_session_is_given_back),
        TEST(a_long_prompt_is_stored_as_it_goes),
        TEST(other_settings_share_nothing),
        TEST(state_of_unknown_origin_is_not_stored),
        TEST(an_entry_holds_nothing_of_tokens_that_were_cut),
        TEST(nothing_is_written_unless_it_is_asked_for_and_pays),
        TEST(a_damaged_or_foreign_entry_is_dropped_and_written_anew),
        TEST(the_pages_before_a_damaged_one_are_used),
        TEST(what_was_used_longest_ago_goes_first_and_from_its_end),
        TEST(a_prompt_past_the_limit_keeps_its_beginning),
        TEST(only_entries_and_their_drafts_are_removed),
        TEST(a_full_drive_gets_one_note_and_is_tried_again),
        TEST(the_model_carries_on_while_the_drive_hangs),
        TEST(blocks_that_a_device_holds_are_fetched_first),
        TEST(random_use_keeps_every_bit_within_the_budget),
        TEST(state_is_kept_where_messages_begin),
        TEST(a_tool_loop_does_not_push_out_its_own_start),
        TEST(random_conversations_keep_every_bit),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
