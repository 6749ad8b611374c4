/* Whatever the budgets, and however sessions come by their tokens, a GPU's logits are the CPU's. Most tests
 * have f32 weights and cache, so that anything beyond rounding shows. */
#include "tests/support/test.h"

#include <math.h>

#include "runtime/gpu/state.h"
#include "tests/support/gpu_rig.h"
#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

enum { VOCAB = 101, CONTEXT = 512, LAYERS = 5, EXPERTS = 20, TOP_K = 3, ROUTED = (LAYERS - 1) * EXPERTS };
static const double TOLERANCE = 1e-4;

static const char *path;
static int32_t story[CONTEXT];
static sluice_model *cpu;

static sluice_model *open_file(const char *file, sluice_options options) {
    options.kv = SLUICE_KV_F32;
    options.threads = 1;
    options.gpu = options.gpu ? options.gpu : "0";
    return open_test_model(file, options);
}

static sluice_model *open_model(sluice_options options) {
    return open_file(path, options);
}

static int set_up(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, LAYERS, EXPERTS, TOP_K);
    add_every_block(&desc);
    desc.context = CONTEXT;
    desc.layers[2].indexer.top_k = desc.layers[3].indexer.top_k = desc.layers[1].window = 40;
    path = write_f32_model("hybrid.slab", &desc);
    for (uint32_t i = 0; i < CONTEXT; i++)
        story[i] = (int32_t)((i * i * 31 + i / 7) % VOCAB);
    setenv("STANDIN_DEVICES", "1G,1G", 1);
    cpu = open_model((sluice_options){.gpu = "off"});
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    sluice_model_close(cpu);
    return 0;
}

/* The least that holds every layer. */
static uint64_t least_vram(void) {
    sluice_model *model = open_model((sluice_options){0});
    gpu_tier *gpu = model->gpu;
    uint64_t bytes = gpu->cards[0].fixed_bytes + prefill_scratch_bytes(gpu, (batch_size){32, CONTEXT}) +
                     copies_bytes(gpu, kv_blocks_in_use(model->cache.layout, CONTEXT, 32));
    sluice_model_close(model);
    return bytes;
}

static void compare(sluice_session *session) {
    assert_like_fresh(session, cpu, TOLERANCE);
}

/* The story up to `fork`, and something else from there. */
static const int32_t *forked(size_t fork) {
    static int32_t ids[CONTEXT];
    for (size_t i = 0; i < CONTEXT; i++)
        ids[i] = (story[i] + (i >= fork)) % VOCAB;
    return ids;
}

static sluice_session *ask(sluice_model *model, const int32_t *ids, size_t count, size_t expected_reuse) {
    sluice_error error;
    size_t reused;
    sluice_session *session = sluice_model_session_for(model, ids, count, &error);
    assert_ok(session && sluice_session_prefill(session, ids, count, &reused, NULL, &error), &error);
    assert_int_equal(reused, expected_reuse);
    compare(session);
    return session;
}

static void decode(sluice_session *session, uint32_t tokens) {
    for (uint32_t i = 0; i < tokens; i++) {
        sluice_error error;
        assert_ok(sluice_session_feed(session, &story[session->kv.length], 1, NULL, NULL, &error), &error);
        compare(session);
    }
}

/* Sequence i gets 1 + i * more tokens, of which all but one may be cut. */
static void step_together(sluice_session **sessions, uint32_t count, uint32_t more, sluice_phase phase) {
    sluice_error error;
    sluice_feed feeds[STORIES] = {0};
    for (uint32_t i = 0; i < count; i++)
        feeds[i] = (sluice_feed){sessions[i], story_ids(i) + sessions[i]->kv.length, 1 + i * more,
                                 .rollback = phase == SLUICE_PHASE_DECODE ? i * more : 0};
    assert_ok(sluice_sessions_feed(feeds, count, phase, NULL, &error), &error);
    for (uint32_t i = 0; i < count; i++)
        compare(sessions[i]);
}

static void converse(sluice_model *model) {
    decode(ask(model, story, 36, 0), 8);
    decode(ask(model, forked(0), 12, 0), 2);
    decode(ask(model, story, 60, 44), 4);
    decode(ask(model, forked(40), 45, 36 - REWRITTEN_TOKENS), 2);
}

static uint32_t count_tier(const sluice_model *model, sluice_tier tier) {
    uint8_t tiers[LAYERS * EXPERTS];
    sluice_model_tiers(model, tiers);
    uint32_t count = 0;
    for (size_t i = 0; i < COUNT_OF(tiers); i++)
        count += tiers[i] == tier;
    return count;
}

static sluice_store_stats stats_of(const sluice_model *model) {
    sluice_stats stats;
    sluice_model_stats(model, &stats);
    return stats.store;
}

static void resident_experts_keep_no_host_copy(void **state) {
    (void)state;
    sluice_model *model = open_model((sluice_options){0});
    sluice_store_stats loaded = stats_of(model);
    converse(model);
    assert_int_equal(count_tier(model, SLUICE_TIER_VRAM), ROUTED);
    assert_int_equal(stats_of(model).bytes_read, loaded.bytes_read);
    assert_int_equal(stats_of(model).hits, stats_of(model).gpu_hits);
    /* One layer's worth has passed through. */
    assert_in_range(loaded.cached_bytes, 1, EXPERTS * container_totals_of(model->file).slab);
    sluice_model_close(model);
}

static void the_cpu_computes_what_vram_lacks(void **state) {
    (void)state;
    const sluice_io modes[] = {SLUICE_IO_AUTO, SLUICE_IO_MMAP};
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        sluice_model *model = open_model((sluice_options){.vram = least_vram(), .io = modes[i]});
        assert_int_equal(model->info.gpu_layers, LAYERS);
        converse(model);
        assert_in_range(count_tier(model, SLUICE_TIER_VRAM), 1, ROUTED - 1);
        assert_in_range(stats_of(model).gpu_hits, 1, stats_of(model).hits - 1);
        sluice_model_close(model);
    }
}

/* A process-wide --ram cannot be made this tight for so small a model. */
static void all_three_tiers_work_together(void **state) {
    (void)state;
    const uint32_t slots[] = {2, 9};
    for (size_t i = 0; i < COUNT_OF(slots); i++) {
        sluice_model *model = open_model((sluice_options){.vram = least_vram()});
        model->budget.experts = slots[i] * container_totals_of(model->file).slab;
        uint64_t loaded = stats_of(model).bytes_read;
        converse(model);
        assert_true(count_tier(model, SLUICE_TIER_VRAM) && count_tier(model, SLUICE_TIER_DISK));
        assert_true(stats_of(model).bytes_read > loaded);
        sluice_model_close(model);
    }
}

static void vram_adapts_to_what_is_chosen(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *model = open_model((sluice_options){.vram = least_vram()});
    sluice_session *session = sluice_session_new(model, &error);
    uint64_t hits[12];
    for (size_t round = 0; round < COUNT_OF(hits); round++) {
        uint64_t before = stats_of(model).gpu_hits;
        sluice_session_clear(session);
        decode(session, 1);
        hits[round] = stats_of(model).gpu_hits - before;
    }
    assert_true(hits[0] < (LAYERS - 1) * TOP_K);
    assert_int_equal(hits[COUNT_OF(hits) - 1], (LAYERS - 1) * TOP_K);
    sluice_model_close(model);
}

static void the_cpu_runs_the_layers_that_do_not_fit(void **state) {
    (void)state;
    uint64_t whole = least_vram();
    uint32_t tried = LAYERS;
    for (uint64_t vram = whole - DEVICE_ALIGNMENT; tried > 2; vram -= whole / 32) {
        sluice_model *model = open_model((sluice_options){.vram = vram});
        if (model->info.gpu_layers < tried) {
            assert_int_equal(model->info.gpu_layers, --tried);
            converse(model);
        }
        sluice_model_close(model);
    }
}

/* As in a large model, a layer is a small part of the trunk, and so could take the last of the room. */
static void a_full_card_still_takes_long_passes(void **state) {
    (void)state;
    enum { MANY_LAYERS = 64 };
    static model_desc desc;
    small_description(&desc, MANY_LAYERS, 4, TOP_K);
    sluice_model *model = open_file(write_f32_model("deep.slab", &desc), (sluice_options){.vram = 4 * MIB});
    assert_in_range(model->info.gpu_layers, MANY_LAYERS / 3, MANY_LAYERS - 1);
    uint64_t full_cache = copies_bytes(model->gpu, kv_blocks_in_use(model->cache.layout, desc.context, 128));
    assert_true(arena_allows(model->gpu, 128, full_cache,
                             prefill_scratch_bytes(model->gpu, (batch_size){128, desc.context})));
    sluice_model_close(model);
}

static void a_growing_cache_pushes_experts_out(void **state) {
    (void)state;
    sluice_model *model = open_model((sluice_options){.vram = least_vram()});
    uint32_t at_first = count_tier(model, SLUICE_TIER_VRAM);
    decode(ask(model, story, KV_PAGE - 2, 0), 4);
    assert_true(count_tier(model, SLUICE_TIER_VRAM) < at_first);
    ask(model, forked(0), 5, 0);
    ask(model, story, KV_PAGE + 5, KV_PAGE + 2); /* both pages have been to the host and back */
    sluice_model_close(model);
}

static void a_second_card_takes_its_share(void **state) {
    (void)state;
    sluice_model *model = open_model((sluice_options){0});
    bool has_two = model->gpu->backend.devices > 1;
    sluice_model_close(model);
    if (!has_two)
        skip();
    model = open_model((sluice_options){.gpu = "0,1", .vram = least_vram()});
    converse(model);
    sluice_session *sessions[] = {new_session(model), new_session(model)};
    step_together(sessions, 2, 3, SLUICE_PHASE_DECODE);
    uint32_t held[2] = {0};
    for (uint32_t key = 0; key < LAYERS * EXPERTS; key++) {
        vram_place place = store_vram_find(model->cpu.experts, key);
        held[place.device] += place.slot != NO_SLOT;
    }
    assert_true(held[0] > 0 && held[1] > held[0]);
    sluice_model_close(model);
}

static bool stop_at_second_layer(void *context, const char *task, uint64_t done, uint64_t total) {
    (void)task, (void)done, (void)total;
    return ++*(int *)context < 2;
}

static void a_cancelled_pass_leaves_no_trace(void **state) {
    (void)state;
    sluice_model *model = open_model((sluice_options){.vram = least_vram()});
    sluice_session *session = ask(model, story, 20, 0);
    for (size_t tokens = 1; tokens <= 9; tokens += 8) {
        sluice_error error;
        sluice_monitor monitor = {.progress = stop_at_second_layer, .context = &(int){0}};
        assert_false(sluice_session_feed(session, forked(0), tokens, NULL, &monitor, &error));
        assert_int_equal(error.status, SLUICE_E_CANCELLED);
        decode(ask(model, story, 20, 20 - REWRITTEN_TOKENS), 1);
    }
    sluice_model_close(model);
}

static void a_session_moves_between_cpu_and_gpu(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *model = open_model((sluice_options){0});
    sluice_session *on_gpu = ask(model, story, 45, 0), *on_cpu = sluice_session_new(cpu, &error);
    for (int turn = 0; turn < 2; turn++) {
        sluice_session *from = turn ? on_cpu : on_gpu, *to = turn ? on_gpu : on_cpu;
        assert_ok(sluice_session_save(from, scratch_path("state"), NULL, &error), &error);
        assert_ok(sluice_session_load(to, scratch_path("state"), NULL, &error), &error);
        decode(to, 3);
    }
    sluice_model_close(model);
}

/* ---- Several sequences ---- */

static void decode_passes_of_many_rows_replay_one_graph(void **state) {
    (void)state;
    const sluice_options settings[] = {{0}, {.vram = least_vram()}, {.vram = least_vram() * 9 / 10}};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        sluice_model *model = open_model(settings[i]);
        sluice_session *sessions[] = {new_session(model), new_session(model)};
        step_together(sessions, 2, 42, SLUICE_PHASE_PREFILL);
        assert_int_equal(model->gpu->graph_count, 1);
        for (int step = 0; step < 3; step++)
            step_together(sessions, 2, 0, SLUICE_PHASE_DECODE);
        assert_int_equal(model->gpu->graph_count, 2);
        sluice_model_close(model);
    }
}

/* These take the tensor cores' kernels, which f32 never does. The tolerances are those of docs/gpu.md. */
static void graphs_of_many_rows_take_quantized_weights_and_an_f16_cache(void **state) {
    (void)state;
    static model_desc desc;
    desc = *cpu->program->desc;
    for (layer_desc *layer = desc.layers; layer < desc.layers + LAYERS; layer++) {
        layer->attention.head_dim = 16;
        layer->latent.kv_rank = 68;
    }
    const struct {
        const char *file;
        sluice_kv kv;
        double tolerance;
    } cases[] = {{write_small_model("quantized.slab", &desc), SLUICE_KV_F32, 0.03},
                 {write_f32_model("aligned.slab", &desc), SLUICE_KV_F16, 0.005}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        sluice_model *reference = open_test_model(cases[i].file, (sluice_options){.kv = cases[i].kv});
        sluice_model *model = open_test_model(cases[i].file, (sluice_options){.kv = cases[i].kv, .gpu = "0"});
        sluice_error error;
        sluice_feed feeds[] = {{new_session(model), story_ids(0), .count = 2},
                               {new_session(model), story_ids(1), .count = 3}};
        assert_ok(sluice_sessions_feed(feeds, COUNT_OF(feeds), SLUICE_PHASE_DECODE, NULL, &error), &error);
        assert_int_equal(model->gpu->graph_count, 2);
        for (size_t j = 0; j < COUNT_OF(feeds); j++)
            assert_like_fresh(feeds[j].session, reference, cases[i].tolerance);
        sluice_model_close(model);
        sluice_model_close(reference);
    }
}

static void drafts_roll_back_on_the_card(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *model = open_model((sluice_options){0});
    sluice_session *sessions[] = {new_session(model), new_session(model), new_session(model)};
    for (uint32_t more = 1; more <= 4; more += 3) {
        step_together(sessions, 3, more, SLUICE_PHASE_DECODE);
        uint64_t computed = model->tokens;
        for (size_t i = 1; i < 3; i++)
            assert_ok(sluice_session_truncate(sessions[i], sessions[i]->kv.length - more, &error), &error);
        assert_int_equal(model->tokens, computed);
        step_together(sessions, 3, 0, SLUICE_PHASE_DECODE);
    }
    sluice_model_close(model);
}

static void more_shapes_than_graphs_are_recorded_anew(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *model = open_model((sluice_options){0});
    sluice_session *session = new_session(model);
    for (uint32_t pass = 0; pass <= MAX_GRAPHS + 1; pass++) {
        uint32_t shape = pass % (MAX_GRAPHS + 1);
        sluice_feed feed = {session, story + session->kv.length, .count = 1 + shape % MAX_GRAPH_ROWS,
                            .rollback = shape / MAX_GRAPH_ROWS};
        assert_ok(sluice_sessions_feed(&feed, 1, SLUICE_PHASE_DECODE, NULL, &error), &error);
        compare(session);
    }
    assert_int_equal(model->gpu->graph_count, MAX_GRAPHS);
    sluice_model_close(model);
}

static void old_graphs_make_way_when_the_driver_refuses_one(void **state) {
    (void)state;
    sluice_error error;
    sluice_model_close(open_model((sluice_options){0})); /* so that the check makes no graphs now */
    setenv("STANDIN_FAIL", "graph:3", 1);
    sluice_model *model = open_model((sluice_options){0});
    unsetenv("STANDIN_FAIL");
    bool is_standin = !strcmp(model->info.gpu, "Stand-in 0");
    sluice_session *session = new_session(model);
    for (uint32_t rows = 2; rows <= 3; rows++) {
        sluice_feed feed = {session, story + session->kv.length, .count = rows};
        assert_ok(sluice_sessions_feed(&feed, 1, SLUICE_PHASE_DECODE, NULL, &error), &error);
        compare(session);
    }
    assert_int_equal(model->gpu->graph_count, is_standin ? 1 : 3);
    decode(session, 1);
    sluice_model_close(model);
}

static void an_idle_sequence_gives_its_room_back(void **state) {
    (void)state;
    sluice_model *model = open_model((sluice_options){0});
    sluice_session *idle = new_session(model), *busy = new_session(model);
    decode(idle, 2);
    for (int pass = 0; pass < 70; pass++)
        feed_story(busy, 1, 1);
    assert_null(idle->kv.state->device);
    compare(busy);
    decode(idle, 1);
    sluice_model_close(model);
}

/* The card has room for every expert, a prompt's scratch, and the pages of two sequences but not three. */
static void a_prompt_pushes_out_idle_pages_before_experts(void **state) {
    (void)state;
    uint64_t experts = ROUTED * container_totals_of(cpu->file).slab;
    sluice_model *model = open_model((sluice_options){.vram = least_vram() + experts, .batch = 32});
    uint64_t loaded = stats_of(model).bytes_read;
    sluice_session *sessions[] = {new_session(model), new_session(model), new_session(model)};
    for (uint32_t turn = 0; turn < 2 * COUNT_OF(sessions); turn++) {
        feed_story(sessions[turn % 3], turn % 3, 32);
        compare(sessions[turn % 3]);
        assert_int_equal(count_tier(model, SLUICE_TIER_VRAM), ROUTED);
    }
    assert_int_equal(stats_of(model).bytes_read, loaded);
    sluice_model_close(model);
}

static void random_use_agrees_with_the_cpu(void **state) {
    (void)state;
    const sluice_options settings[] = {{.context = 48}, {.vram = least_vram(), .context = 300}};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        sluice_model *model = open_model(settings[i]);
        assert_int_equal(exercise_sessions(model, (exercise_plan){cpu, TOLERANCE, .steps = 40, .seed = i}),
                         0);
        sluice_model_close(model);
    }
}

/* With too little VRAM and RAM, so that uploads and reads are in flight. */
static void random_use_outlives_a_card(void **state) {
    (void)state;
    sluice_options options = {.gpu = "auto", .vram = least_vram(), .context = 300};
    for (uint32_t waits = 7; waits < 200; waits = 4 * waits + 3) {
        sluice_model *model = open_model(options);
        model->budget.experts = 9 * container_totals_of(model->file).slab;
        lose_card_at_wait(model, waits);
        for (uint64_t seed = waits; model->gpu; seed++)
            assert_int_equal(exercise_sessions(model, (exercise_plan){cpu, TOLERANCE, .steps = 15, seed}), 0);
        sluice_model_close(model);
    }
}

/* ---- Uploads in flight ---- */

static uint64_t available_memory; /* 0 for the machine's own */

WRAPPER(os_memory, os_memory_now, void) {
    return available_memory ? (os_memory){64 * GIB, available_memory} : __real_os_memory_now();
}

/* The stand-in then copies nothing until something waits for it. */
static int make_copies_late(void **state) {
    (void)state;
    return setenv("STANDIN_DELAY_US", "1000000000", 1);
}

static int restore_machine(void **state) {
    (void)state;
    available_memory = 0;
    return unsetenv("STANDIN_DELAY_US");
}

#define WITH_LATE_COPIES(test) cmocka_unit_test_setup_teardown(test, make_copies_late, restore_machine)

static sluice_session *session_on_standin(sluice_options options) {
    sluice_model *model = open_model((sluice_options){0});
    bool is_real = strcmp(model->info.gpu, "Stand-in 0") != 0;
    sluice_model_close(model);
    if (is_real)
        skip();
    options.vram = options.vram ? options.vram : least_vram();
    model = open_model(options);
    /* Locking the slots that warming fills later would wait for the uploads. */
    for (int waits = 0; !options.gpu && stats_of(model).cached_bytes < ROUTED * model->gpu->slab_bytes;
         waits++) {
        assert_true(waits < 30 * 1000);
        os_sleep(1000 * 1000);
    }
    return new_session(model);
}

/* So that every expert of the next pass deserves an upload. */
static void empty_card(sluice_model *model, uint32_t card_index) {
    sluice_error error;
    vram_move move;
    assert_ok(card_index || vram_fit(model->gpu, 0, &error), &error);
    while (store_vram_resize(model->cpu.experts, card_index, 0, &move)) {
    }
    store_vram_resize(model->cpu.experts, card_index, vram_first_slots(model->gpu, card_index), &move);
}

static const upload *upload_to(const gpu_tier *gpu, uint32_t card_index) {
    for (const upload *one = gpu->uploads; one < gpu->uploads + gpu->upload_count; one++)
        if (one->place.device == card_index)
            return one;
    return NULL;
}

/* Repeats the story's first token, until a pass ends with an expert of it on its way to the card. The first
 * may not, since a slot that it fills is page-locked only for the next. */
static uint32_t leave_in_flight(sluice_session *session, uint32_t card_index) {
    for (int pass = 0; !upload_to(session->model->gpu, card_index); pass++) {
        assert_true(pass < 12);
        empty_card(session->model, card_index);
        sluice_session_clear(session);
        decode(session, 1);
    }
    return upload_to(session->model->gpu, card_index)->key;
}

static bool is_in_vram(const sluice_model *model, uint32_t key) {
    return store_vram_find(model->cpu.experts, key).slot != NO_SLOT;
}

typedef struct {
    const sluice_model *model;
    uint32_t key;
} awaited_expert;

/* The first layer has no experts, so its end shows how the pass began. */
static bool expect_in_vram(void *context, const char *task, uint64_t done, uint64_t total) {
    (void)task, (void)done, (void)total;
    const awaited_expert *awaited = context;
    return is_in_vram(awaited->model, awaited->key);
}

static void feed_with_expert_in_vram(sluice_session *session, uint32_t tokens, uint32_t key) {
    sluice_error error;
    sluice_monitor monitor = {.progress = expect_in_vram, .context = &(awaited_expert){session->model, key}};
    sluice_session_clear(session);
    assert_ok(sluice_session_feed(session, story, tokens, NULL, &monitor, &error), &error);
    compare(session);
}

static void an_upload_outlasts_passes_and_is_used_once_done(void **state) {
    (void)state;
    sluice_error error;
    sluice_session *session = session_on_standin((sluice_options){0});
    sluice_model *model = session->model;
    uint32_t key = leave_in_flight(session, 0);
    sluice_session_clear(session);
    decode(session, 1);
    assert_false(is_in_vram(model, key));
    assert_ok(finish_queue(model->gpu, first_device(model->gpu), QUEUE_TRANSFER, &error), &error);
    feed_with_expert_in_vram(session, 1, key);
    sluice_model_close(model);
}

static void an_upload_from_pageable_memory_ends_with_its_pass(void **state) {
    (void)state;
    sluice_session *session = session_on_standin((sluice_options){.io = SLUICE_IO_MMAP});
    for (int pass = 0; pass < 12; pass++) {
        sluice_session_clear(session);
        decode(session, 1);
        assert_int_equal(session->model->gpu->upload_count, 0);
    }
    uint64_t before = stats_of(session->model).gpu_hits;
    sluice_session_clear(session);
    decode(session, 1);
    assert_int_equal(stats_of(session->model).gpu_hits - before, (LAYERS - 1) * TOP_K);
    sluice_model_close(session->model);
}

/* The longer prompt has made more room than the second needs, so no slot has to move for it. */
static void a_prompt_waits_for_uploads(void **state) {
    (void)state;
    sluice_session *session = session_on_standin((sluice_options){.gpu = "0,1"});
    feed_story(session, 1, 32);
    feed_with_expert_in_vram(session, 2, leave_in_flight(session, 1));
    sluice_model_close(session->model);
}

/* One pass brings as many sessions as the card has room for. */
static void the_kv_cache_gets_the_slots_of_uploads(void **state) {
    (void)state;
    sluice_session *session = session_on_standin((sluice_options){0});
    gpu_tier *gpu = session->model->gpu;
    leave_in_flight(session, 0);
    uint64_t last_slot = 0, one_session = gpu->copies.bytes;
    for (uint32_t i = 0; i < gpu->upload_count; i++)
        last_slot = max_u64(last_slot, gpu->uploads[i].place.slot);
    sluice_session *others[STORIES];
    uint32_t count = 0;
    while (count < STORIES && (count + 2) * one_session <= arena_room(gpu))
        others[count++] = new_session(session->model);
    step_together(others, count, 0, SLUICE_PHASE_DECODE);
    assert_true(vram_used_bytes(gpu) + gpu->copies.bytes <= arena_room(gpu));
    assert_true(vram_used_bytes(gpu) <= last_slot * gpu->slab_bytes);
    decode(session, 2);
    sluice_model_close(session->model);
}

static void lower_the_budget(sluice_model *model) {
    model->budget.experts = STORE_MIN_SLOTS * model->gpu->slab_bytes;
}

static void run_short_of_memory(sluice_model *model) {
    (void)model;
    available_memory = 1;
    os_sleep(250 * 1000 * 1000);
}

static void (*const SHRINKINGS[])(sluice_model *) = {lower_the_budget, run_short_of_memory};

static void a_shrinking_ram_cache_recalls_its_loans(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(SHRINKINGS); i++) {
        sluice_session *session = session_on_standin((sluice_options){0});
        sluice_model *model = session->model;
        uint32_t key = leave_in_flight(session, 0);
        SHRINKINGS[i](model);
        feed_with_expert_in_vram(session, 1, key);
        assert_int_equal(stats_of(model).cached_bytes, STORE_MIN_SLOTS * model->gpu->slab_bytes);
        decode(session, 2);
        sluice_model_close(model);
    }
}

/* The stand-in ends the process if pages are unlocked under a copy. */
static void closing_waits_for_uploads_to_every_card(void **state) {
    (void)state;
    sluice_session *session = session_on_standin((sluice_options){.gpu = "0,1"});
    uint32_t key = leave_in_flight(session, 1);
    assert_false(is_in_vram(session->model, key));
    sluice_model_close(session->model);
}

/* Whoever settles the upload, no layer runs after it. A mark on a queue that is being recorded loses a card.
 */
static void a_card_that_is_lost_under_an_upload_fails_the_next_pass(void **state) {
    (void)state;
    for (size_t i = 0; i <= COUNT_OF(SHRINKINGS); i++) {
        sluice_error error;
        sluice_session *session = session_on_standin((sluice_options){.gpu = "0,1"});
        gpu_tier *gpu = session->model->gpu;
        leave_in_flight(session, 1);
        assert_ok(finish_queue(gpu, gpu->cards[1].device, QUEUE_TRANSFER, &error), &error);
        lose_card(session->model, 1);
        if (i)
            SHRINKINGS[i - 1](session->model);
        uint32_t layers_run = 0;
        sluice_monitor monitor = {.progress = count_call, .context = &layers_run};
        assert_fails(sluice_session_feed(session, story, 1, NULL, &monitor, &error), &error, SLUICE_E_DEVICE,
                     "GPU 1");
        assert_true(layers_run == 0 && gpu->upload_count == 0);
        sluice_model_close(session->model);
    }
}

/* ---- Prediction layers ---- */

enum { PREDICTING = 3, PREDICTED_ROWS = 40, HIDDEN = 72 };

/* Sequence i gets `rows` + i tokens. Every hidden state bears on the last logits of its predictor. */
static void predict_together(sluice_session **sessions, uint32_t rows, sluice_phase phase) {
    static float hidden[PREDICTING][PREDICTED_ROWS * HIDDEN];
    sluice_error error;
    sluice_feed feeds[2 * PREDICTING];
    for (uint32_t i = 0; i < PREDICTING; i++) {
        const int32_t *ids = story_ids(i) + sessions[i]->kv.length;
        feeds[i] = (sluice_feed){sessions[i], ids, rows + i, .hidden = hidden[i]};
        feeds[PREDICTING + i] =
            (sluice_feed){sessions[PREDICTING + i], ids + 1, rows + i, .input_hidden = hidden[i]};
    }
    assert_ok(sluice_sessions_feed(feeds, PREDICTING, phase, NULL, &error) &&
                  sluice_sessions_feed(feeds + PREDICTING, PREDICTING, phase, NULL, &error),
              &error);
}

static void prediction_layers_get_the_hidden_states_of_each_sequence(void **state) {
    (void)state;
    static model_desc desc;
    desc = *cpu->program->desc;
    add_prediction_layers(&desc);
    const char *file = write_f32_model("predicting.slab", &desc), *devices[] = {"off", "0"};
    sluice_session *sessions[2][2 * PREDICTING];
    for (size_t on = 0; on < 2; on++) {
        sluice_model *model =
            open_predicting_model(file, (sluice_options){.gpu = devices[on], .kv = SLUICE_KV_F32});
        for (uint32_t i = 0; i < 2 * PREDICTING; i++)
            sessions[on][i] = i < PREDICTING ? new_session(model) : new_predictor(model, 0);
        predict_together(sessions[on], PREDICTED_ROWS - PREDICTING, SLUICE_PHASE_PREFILL);
        predict_together(sessions[on], 1, SLUICE_PHASE_DECODE);
    }
    for (uint32_t i = 0; i < 2 * PREDICTING; i++)
        for (size_t id = 0; id < VOCAB; id++)
            assert_true(fabsf(sessions[1][i]->logits[id] - sessions[0][i]->logits[id]) <= TOLERANCE);

    /* The host keeps the head only for their sake. */
    sluice_model *model = sessions[1][0]->model, *without = open_file(file, (sluice_options){0});
    assert_true(runs_head(model->gpu) && runs_head(without->gpu));
    assert_int_equal(without->gpu->share.trunk_taken - model->gpu->share.trunk_taken,
                     container_tensor(model->file, NO_LAYER, ROLE_HEAD)->size);
    sluice_model_close(without);
    sluice_model_close(model);
    sluice_model_close(sessions[0][0]->model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(resident_experts_keep_no_host_copy),
        cmocka_unit_test(the_cpu_computes_what_vram_lacks),
        cmocka_unit_test(all_three_tiers_work_together),
        cmocka_unit_test(vram_adapts_to_what_is_chosen),
        cmocka_unit_test(the_cpu_runs_the_layers_that_do_not_fit),
        cmocka_unit_test(a_full_card_still_takes_long_passes),
        cmocka_unit_test(a_growing_cache_pushes_experts_out),
        cmocka_unit_test(a_second_card_takes_its_share),
        cmocka_unit_test(a_cancelled_pass_leaves_no_trace),
        cmocka_unit_test(a_session_moves_between_cpu_and_gpu),
        cmocka_unit_test(prediction_layers_get_the_hidden_states_of_each_sequence),
        cmocka_unit_test(decode_passes_of_many_rows_replay_one_graph),
        cmocka_unit_test(graphs_of_many_rows_take_quantized_weights_and_an_f16_cache),
        cmocka_unit_test(drafts_roll_back_on_the_card),
        cmocka_unit_test(more_shapes_than_graphs_are_recorded_anew),
        cmocka_unit_test(old_graphs_make_way_when_the_driver_refuses_one),
        cmocka_unit_test(an_idle_sequence_gives_its_room_back),
        cmocka_unit_test(a_prompt_pushes_out_idle_pages_before_experts),
        cmocka_unit_test(random_use_agrees_with_the_cpu),
        cmocka_unit_test(random_use_outlives_a_card),
        WITH_LATE_COPIES(an_upload_outlasts_passes_and_is_used_once_done),
        WITH_LATE_COPIES(an_upload_from_pageable_memory_ends_with_its_pass),
        WITH_LATE_COPIES(a_prompt_waits_for_uploads),
        WITH_LATE_COPIES(the_kv_cache_gets_the_slots_of_uploads),
        WITH_LATE_COPIES(a_shrinking_ram_cache_recalls_its_loans),
        WITH_LATE_COPIES(closing_waits_for_uploads_to_every_card),
        WITH_LATE_COPIES(a_card_that_is_lost_under_an_upload_fails_the_next_pass),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
