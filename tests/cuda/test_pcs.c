/* What differs between a PC and a server: a display, WDDM, and memory that the GPU shares with the host. Only
 * the stand-in can be all of these. */
#include "tests/support/test.h"

#include "runtime/gpu/state.h"
#include "runtime/store/state.h"
#include "sluice/devices.h"
#include "sluice/placement.h"
#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

enum { LAYERS = 4, EXPERTS = 64, TOP_K = 2, CONTEXT = 256, SLABS = LAYERS * EXPERTS };

#define DEVICES "8M,8M:90:display,8M:90:tcc,64M:90:integrated,24G,24G:90:display"
#define SMALL_CARD (8 * MIB)
enum { PLAIN, DISPLAY, TCC, INTEGRATED, LARGE, LARGE_DISPLAY };

static const char *path;
static sluice_model *cpu;
static bool has_wddm;
static uint64_t machine_memory; /* 0 for the real one */

WRAPPER(bool, os_has_wddm, void) {
    return has_wddm;
}

/* The driver's share of RAM is measured by the process's peak, which would differ from one opening to the
 * next. */
WRAPPER(uint64_t, os_peak_resident_bytes, void) {
    return 0;
}

WRAPPER(os_memory, os_memory_now, void) {
    return machine_memory ? (os_memory){machine_memory, machine_memory} : __real_os_memory_now();
}

static sluice_options on_card(unsigned card_index, sluice_options options) {
    static const char *const names[] = {"0", "1", "2", "3", "4", "5"};
    options.gpu = names[card_index];
    options.kv = SLUICE_KV_F32;
    options.threads = 1;
    return options;
}

static sluice_model *open_on(unsigned card_index, sluice_options options) {
    return open_test_model(path, on_card(card_index, options));
}

static int set_up(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, LAYERS, EXPERTS, TOP_K);
    desc.context = CONTEXT;
    desc.tied_head = true;
    path = write_f32_model("pc.slab", &desc);
    setenv("STANDIN_DEVICES", DEVICES, 1);
    cpu = open_test_model(path, (sluice_options){.kv = SLUICE_KV_F32, .threads = 1});
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    sluice_model_close(cpu);
    return 0;
}

static int be_an_ordinary_machine(void **state) {
    (void)state;
    has_wddm = false;
    machine_memory = 0;
    return unsetenv("STANDIN_LOCKABLE");
}

static uint64_t all_experts(void) {
    return SLABS * container_totals_of(cpu->file).slab;
}

/* The pass of two rows needs a graph that is made after the cache has been locked. */
static void converse(sluice_model *model) {
    sluice_error error;
    sluice_session *session = new_session(model);
    feed_story(session, 0, 40);
    sluice_feed two = {session, story_ids(0) + 40, .count = 2};
    assert_ok(sluice_sessions_feed(&two, 1, SLUICE_PHASE_DECODE, NULL, &error), &error);
    assert_like_fresh(session, cpu, 1e-4);
}

/* ---- Room on the card ---- */

static uint64_t taken_of(unsigned card_index) {
    sluice_model *model = open_on(card_index, (sluice_options){.vram = SMALL_CARD});
    uint64_t bytes = model->info.vram;
    sluice_model_close(model);
    return bytes;
}

static uint64_t left_free_on(unsigned card_index) {
    sluice_model *model = open_on(card_index, (sluice_options){0});
    const card *one = &model->gpu->cards[0];
    uint64_t bytes = one->free_bytes - card_spare_bytes(model->gpu, one);
    sluice_model_close(model);
    return bytes;
}

static void a_display_keeps_its_room(void **state) {
    (void)state;
    assert_true(all_experts() > SMALL_CARD);
    assert_int_equal(taken_of(PLAIN), SMALL_CARD - SMALL_CARD / 16);
    assert_int_equal(taken_of(DISPLAY), SMALL_CARD - SMALL_CARD / 4);
    assert_int_equal(left_free_on(LARGE), 384 * MIB);
    assert_int_equal(left_free_on(LARGE_DISPLAY), GIB);
}

static void so_does_every_card_under_wddm(void **state) {
    (void)state;
    has_wddm = true;
    assert_int_equal(taken_of(PLAIN), SMALL_CARD - SMALL_CARD / 4);
    assert_int_equal(taken_of(TCC), SMALL_CARD - SMALL_CARD / 16);

    sluice_gpu_traits traits;
    assert_true(sluice_describe_gpu_traits(DISPLAY, &traits, NULL));
    assert_true(traits.is_under_wddm && !traits.drives_display);
}

/* ---- Page-locked memory ---- */

static uint64_t locked_by(const sluice_model *model) {
    return model->cpu.experts->locked_slots * container_totals_of(model->file).slab;
}

/* Returns the bytes of the expert cache that end up locked. RAM holds every expert, and loads them in the
 * background. */
static uint64_t locked_on(unsigned card_index) {
    sluice_model *model = open_on(card_index, (sluice_options){.ram = GIB});
    double deadline = os_seconds() + 20;
    for (sluice_store_stats stats = {0}; stats.cached_bytes < all_experts() && os_seconds() < deadline;)
        store_stats(model->cpu.experts, &stats);
    converse(model);
    uint64_t bytes = locked_by(model);
    sluice_model_close(model);
    return bytes;
}

static void under_wddm_well_under_half_of_ram_is_locked(void **state) {
    (void)state;
    has_wddm = true;
    machine_memory = all_experts();
    assert_in_range(locked_on(PLAIN), all_experts() * 37 / 100, all_experts() * 40 / 100);
    assert_int_equal(locked_on(TCC), all_experts());
}

/* As under WSL, or beside another program that locks memory. */
static void a_lower_limit_leaves_the_driver_enough_for_its_graphs(void **state) {
    (void)state;
    char limit[32];
    snprintf(limit, sizeof limit, "%llu", (unsigned long long)(all_experts() / 2));
    setenv("STANDIN_LOCKABLE", limit, 1);
    has_wddm = true;
    assert_in_range(locked_on(PLAIN), all_experts() / 8, all_experts() / 2);
}

/* ---- Integrated GPUs ---- */

static void assert_within_ram(const sluice_model *model, uint64_t ram) {
    const memory_budget *budget = &model->budget;
    assert_int_equal(budget->program + budget->trunk + budget->room + model->info.vram, ram);
}

static void an_integrated_gpu_takes_what_the_driver_counts_as_file_cache(void **state) {
    (void)state;
    sluice_model *model = open_on(INTEGRATED, (sluice_options){.ram = GIB});
    assert_true(model->gpu->cards[0].free_bytes < all_experts());
    assert_true(gpu_for_store(model->gpu)->slots[0] >= SLABS);
    assert_within_ram(model, GIB);
    converse(model);

    /* The host keeps only norms and routers, and so not the tied embedding. */
    assert_non_null(model->trunk.band_hashes);
    matrix embedding = trunk_matrix(&model->trunk, NO_LAYER, ROLE_EMBEDDING);
    static const uint8_t UNTOUCHED[64];
    assert_memory_equal(embedding.data, UNTOUCHED, sizeof UNTOUCHED);
    uint64_t routers = LAYERS * container_tensor(model->file, 0, ROLE_ROUTER)->size;
    assert_in_range(model->budget.trunk, routers, routers + 8 * KIB);
    sluice_model_close(model);
}

static void an_integrated_gpu_holds_no_expert_twice(void **state) {
    (void)state;
    sluice_model *model = open_on(INTEGRATED, (sluice_options){.ram = GIB, .vram = all_experts() / 2});
    converse(model);
    sluice_error error;
    assert_ok(vram_settle(model->gpu, true, &error), &error); /* uploads may outlast a pass */
    const store *experts = model->cpu.experts;
    uint32_t in_vram = 0;
    os_mutex_lock(experts->lock);
    for (uint32_t key = 0; key < SLABS; key++)
        in_vram += slab_in_vram(experts, key) && experts->slabs[key].ram == SLAB_ABSENT;
    os_mutex_unlock(experts->lock);
    assert_int_equal(in_vram, store_vram_slots_used(experts, 0));
    assert_in_range(in_vram, SLABS / 4, SLABS / 2);
    sluice_model_close(model);
}

static uint64_t least_ram_of_the_cpu(void) {
    const memory_budget *budget = &cpu->budget;
    return budget->program + budget->trunk + budget->full_session + budget->scratch +
           store_minimum_budget(cpu->file);
}

/* The GPU gets more layers, and then more experts, as --ram rises. */
static void under_auto_any_ram_that_suits_the_cpu_suits_an_integrated_gpu(void **state) {
    (void)state;
    bool seen[LAYERS + 1] = {0};
    for (uint64_t ram = least_ram_of_the_cpu(); !seen[LAYERS]; ram += 32 * KIB) {
        sluice_error error;
        sluice_options options =
            on_card(INTEGRATED, (sluice_options){.ram = ram, .context = CONTEXT, .forget_heat = true});
        sluice_model *model = sluice_model_open(path, &options, &error);
        if (!model) {
            assert_int_equal(error.status, SLUICE_E_DEVICE); /* for which `auto` takes the CPU */
            assert_non_null(strstr(error.message, "Raise --ram, which it shares"));
            seen[0] = true;
            continue;
        }
        assert_within_ram(model, ram);
        uint64_t for_misses = 4 * TOP_K * container_totals_of(model->file).slab;
        assert_true(model->budget.room >= model->budget.full_session + model->budget.scratch + for_misses);
        if (!seen[model->info.gpu_layers])
            converse(model);
        seen[model->info.gpu_layers] = true;
        sluice_model_close(model);
    }
    assert_true(seen[0] && seen[LAYERS - 1]);
}

/* ---- Plans ---- */

static uint32_t slots_of(const sluice_model *model) {
    uint32_t slots = 0;
    for (uint32_t i = 0; i < model->gpu->card_count; i++)
        slots += store_vram_slots_used(model->cpu.experts, i);
    return slots;
}

static void assert_plan_is_run(const sluice_outline *outline, sluice_options options) {
    sluice_error error;
    sluice_plan plan;
    sluice_gpu_plan gpu;
    options.forget_heat = true;
    assert_ok(sluice_plan_with_gpu(outline, &options, (sluice_rates){40e9, 2e9}, 0, &plan, &gpu, &error),
              &error);
    sluice_model *model = open_test_model(path, options);
    assert_int_equal(gpu.vram, model->info.vram);
    assert_int_equal(gpu.layers, model->info.gpu_layers);
    assert_int_equal(gpu.slots, slots_of(model));
    assert_int_equal(plan.trunk, model->budget.trunk);
    assert_int_equal(plan.cache + plan.unused, model->budget.experts);
    assert_int_equal(plan.slots, min_u64(model->cpu.experts->host_slabs, model->cpu.experts->budget_slots));
    assert_int_equal(gpu.in_ram + plan.program + plan.trunk + plan.session + plan.cache + plan.unused,
                     plan.ram);
    sluice_model_close(model);
}

static void a_plan_is_what_a_run_does_on_every_kind_of_card(void **state) {
    (void)state;
    sluice_outline *outline = sluice_outline_open(path, NULL, NULL);
    const uint64_t rams[] = {GIB, least_ram_of_the_cpu() + all_experts() / 2};
    for (size_t i = 0; i < COUNT_OF(rams); i++) {
        sluice_options options = {.ram = rams[i]};
        for (unsigned card_index = PLAIN; card_index <= LARGE; card_index++)
            assert_plan_is_run(outline, on_card(card_index, options));
        options = on_card(PLAIN, options);
        options.gpu = "0,1";
        assert_plan_is_run(outline, options);
    }
    assert_plan_is_run(outline, on_card(INTEGRATED, (sluice_options){.ram = GIB, .vram = all_experts() / 2}));
    sluice_outline_close(outline);
}

#define PC_TEST(name) cmocka_unit_test_teardown(name, be_an_ordinary_machine)

int main(void) {
    const struct CMUnitTest tests[] = {
        PC_TEST(a_display_keeps_its_room),
        PC_TEST(so_does_every_card_under_wddm),
        PC_TEST(under_wddm_well_under_half_of_ram_is_locked),
        PC_TEST(a_lower_limit_leaves_the_driver_enough_for_its_graphs),
        PC_TEST(an_integrated_gpu_takes_what_the_driver_counts_as_file_cache),
        PC_TEST(an_integrated_gpu_holds_no_expert_twice),
        PC_TEST(under_auto_any_ram_that_suits_the_cpu_suits_an_integrated_gpu),
        PC_TEST(a_plan_is_what_a_run_does_on_every_kind_of_card),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
