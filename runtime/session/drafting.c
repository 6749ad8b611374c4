#include "runtime/backend/steps.h"
#include "runtime/session/engine.h"

static cost_tier tier_of(const sluice_model *model) {
    container_totals totals = container_totals_of(model->file);
    uint64_t experts = totals.slab * totals.slab_count;
    if (model->info.gpu_layers == model->program->layer_count &&
        model->info.vram >= totals.resident + experts)
        return COSTS_GPU;
    return model->budget.experts + model->info.vram >= experts ? COSTS_RESIDENT : COSTS_STREAMED;
}

void drafting_open(sluice_model *model, sluice_draft mode) {
    model->drafting = (drafting_state){.mode = mode, .costs = pass_costs_assume(tier_of(model))};
}

void drafting_close(sluice_model *model) {
    elastic_free(&model->drafting.logits);
}

sluice_draft drafting_mode(const sluice_model *model) {
    return model->drafting.mode;
}

/* A GPU leaves its graphs for a larger pass, and takes the kernels of prefill. */
uint32_t drafting_row_limit(const sluice_model *model) {
    return (uint32_t)min_u64(model->budget.batch, model->gpu ? MAX_DECODE_ROWS : MAX_COSTED_ROWS);
}

/* ---- Costs ---- */

/* The tier changes when a GPU is lost. */
const pass_costs *drafting_costs(sluice_model *model) {
    if (model->drafting.costs.tier != tier_of(model))
        model->drafting.costs = pass_costs_assume(tier_of(model));
    return &model->drafting.costs;
}

void drafting_time_pass(sluice_model *model, uint32_t rows, double seconds) {
    if (model->drafting.mode == SLUICE_DRAFT_AUTO)
        pass_costs_learn(&model->drafting.costs, rows, seconds);
}

/* ---- Memory ---- */

uint64_t drafting_bytes(const sluice_model *model) {
    return model->drafting.logits.held;
}

bool drafting_free_logits(sluice_model *model) {
    drafting_state *state = &model->drafting;
    return !state->logits_are_lent && state->logits.held && elastic_resize(&state->logits, 0);
}

bool drafting_reclaim(sluice_model *model) {
    return drafting_free_logits(model);
}

/* Without its log, a recurrent layer would compute all since its last checkpoint again for a wrong draft. */
static memory_demand demand_of_drafts(sluice_session *const *sessions, size_t count, uint32_t rows) {
    const sluice_model *model = sessions[0]->model;
    memory_demand demand = {0};
    batch_size size = {rows, 0};
    for (size_t i = 0; i < count; i++) {
        const kv_sequence *kv = &sessions[i]->kv;
        uint32_t end = (uint32_t)min_u64(kv->length + 1 + MAX_ROLLBACK, model->budget.context);
        kv_count_growth(kv, (kv_append){.end = end, .rollback_from = kv->length}, &demand.blocks);
        size.longest = (uint32_t)max_u64(size.longest, end);
    }
    demand.scratch = pass_bytes(&model->pipeline, size);
    return demand;
}

/* The pass that follows has the expert cache make way, before it touches the new pages. */
float *drafting_borrow_logits(sluice_session *const *sessions, size_t count, uint32_t rows) {
    sluice_model *model = sessions[0]->model;
    drafting_state *state = &model->drafting;
    uint64_t row_bytes = model->info.vocabulary * sizeof(float);
    uint64_t bytes = max_u64(round_up(rows * row_bytes, HUGE_PAGE), state->logits.held);
    memory_demand demand = demand_of_drafts(sessions, count, rows);
    if (state->logits_are_lent || !memory_fits(model, demand, demand.scratch + bytes - state->logits.held))
        return NULL;
    if (!state->logits.data && !elastic_reserve(&state->logits, MAX_COSTED_ROWS * row_bytes))
        return NULL;
    state->logits_are_lent = elastic_resize(&state->logits, bytes);
    return state->logits_are_lent ? (float *)state->logits.data : NULL;
}

void drafting_return_logits(sluice_model *model) {
    model->drafting.logits_are_lent = false;
}

/* ---- Counts ---- */

void drafting_count(sluice_model *model, sluice_draft_stats more) {
    sluice_draft_stats *sums = &model->drafting.stats;
    sums->passes += more.passes;
    sums->drafted += more.drafted;
    sums->accepted += more.accepted;
}

sluice_draft_stats sluice_model_draft_stats(const sluice_model *model) {
    return model->drafting.stats;
}
