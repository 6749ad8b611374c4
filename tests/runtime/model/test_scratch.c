/* A pass stays within the scratch that the budget sets aside for it. */
#include "tests/support/test.h"

#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

enum { ROWS = 400, HIDDEN = 72, VOCAB = 101, GUARD_BYTES = 4 << 20, UNTOUCHED = 0xa5 };

static model_desc desc;

static void describe(void) {
    small_description(&desc, 4, 20, 3);
    add_every_block(&desc);
    desc.context = ROWS;
}

static void assert_pass_fits(sluice_session *session, uint32_t rows) {
    static float logits[ROWS * VOCAB], hidden[ROWS * HIDDEN];
    sluice_error error;
    batch pass = {.count = 1, .rows = rows};
    pass.sequences[0] = (batch_sequence){.kv = &session->kv,
                                         .append = {rows, .rollback_from = NO_ROLLBACK},
                                         .ids = story_ids(0),
                                         .rows = rows,
                                         .logit_rows = rows,
                                         .logits = logits,
                                         .input_hidden = hidden};
    uint64_t bytes = forward_scratch_bytes(session->pipeline, size_of_batch(&pass));
    elastic_block memory = {0};
    assert_true(elastic_reserve(&memory, bytes + GUARD_BYTES) &&
                elastic_resize(&memory, bytes + GUARD_BYTES));
    memset(memory.data, UNTOUCHED, bytes + GUARD_BYTES);
    assert_ok(kv_reserve(&session->kv, pass.sequences[0].append, &error) &&
                  forward(session->pipeline, session->model->cpu.experts, &pass, memory.data, &error),
              &error);
    uint64_t end = bytes + GUARD_BYTES;
    while (memory.data[end - 1] == UNTOUCHED)
        end--;
    assert_in_range(end, 1, bytes);
    elastic_free(&memory);
    session_abort(session);
}

static void with_several_streams(void **state) {
    (void)state;
    for (int gated = 0; gated < 2; gated++) {
        describe();
        add_streams(&desc, gated);
        const char *path = write_small_model(gated ? "gated.slab" : "sinkhorn.slab", &desc);
        sluice_model *model = open_test_model(path, (sluice_options){.threads = 2});
        assert_pass_fits(new_session(model), 1);
        assert_pass_fits(new_session(model), ROWS);
        sluice_model_close(model);
    }
}

static void in_prediction_layers(void **state) {
    (void)state;
    describe();
    add_prediction_layers(&desc);
    const char *path = write_small_model("predicting.slab", &desc);
    sluice_model *model = open_predicting_model(path, (sluice_options){.threads = 2});
    for (uint32_t layer = 0; layer < desc.prediction_layers; layer++) {
        assert_pass_fits(new_predictor(model, layer), 1);
        assert_pass_fits(new_predictor(model, layer), ROWS);
    }
    sluice_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(with_several_streams),
        cmocka_unit_test(in_prediction_layers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
