/* Linked into a copy of the program, this makes a tiny model as slow as a large one, without using the
 * processor: with TOKEN_SECONDS set, each row of a pass takes that much longer. */
#include "tests/support/test.h"

#include "base/os.h"
#include "runtime/model/forward.h"

typedef struct {
    const batch *tokens;
    double layer_seconds;
} paced_pass;

static bool rest_after_layer(void *context, uint32_t layers_done, sluice_error *error) {
    const paced_pass *pass = context;
    os_sleep((uint64_t)(pass->layer_seconds * 1e9));
    return pass->tokens->layer_done(pass->tokens->context, layers_done, error);
}

WRAPPER(bool, forward, const pipeline *model, store *weights, const batch *tokens, void *scratch_memory,
        sluice_error *error) {
    const char *seconds = getenv("TOKEN_SECONDS");
    if (!seconds)
        return __real_forward(model, weights, tokens, scratch_memory, error);
    batch paced = *tokens;
    paced.layer_done = rest_after_layer;
    paced.context = &(paced_pass){tokens, strtod(seconds, NULL) * tokens->rows / model->program->layer_count};
    return __real_forward(model, weights, &paced, scratch_memory, error);
}
