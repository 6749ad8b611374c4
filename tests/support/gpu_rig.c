#include "tests/support/gpu_rig.h"

#include "runtime/gpu/state.h"
#include "tests/support/test.h"

/* A mark on a queue that is being recorded fails any device for good. */
static void lose_device(const gpu_backend *api, gpu_device *device) {
    sluice_error error;
    api->start_recording(device);
    api->mark(device, QUEUE_COMPUTE);
    assert_null(api->end_recording(device, &error));
}

void lose_card(sluice_model *model, uint32_t index) {
    lose_device(model->gpu->api, model->gpu->cards[index].device);
}

static const gpu_backend *real;
static uint32_t waits_left;

static bool count_wait(gpu_device *device, gpu_mark mark, sluice_error *error) {
    if (waits_left && --waits_left == 0)
        lose_device(real, device);
    return real->wait(device, mark, error);
}

void lose_card_at_wait(sluice_model *model, uint32_t count) {
    static gpu_backend counting;
    real = model->gpu->api;
    counting = *real;
    counting.wait = count_wait;
    model->gpu->api = &counting;
    waits_left = count;
}
