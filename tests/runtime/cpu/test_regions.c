/* libgomp spins whenever a region opens or closes, which beside busy programs costs more than a token. */
#include "tests/support/test.h"

#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

static _Atomic unsigned regions;

WRAPPER(void, GOMP_parallel, void (*body)(void *), void *data, unsigned threads, unsigned flags) {
    regions++;
    __real_GOMP_parallel(body, data, threads, flags);
}

static void a_model_opens_one_region_however_many_tokens_it_writes(void **state) {
    (void)state;
#ifdef __clang__
    skip(); /* it calls another runtime */
#endif
    static model_desc desc;
    small_description(&desc, 2, 4, 2);
    sluice_model *model =
        open_test_model(write_small_model("model.slab", &desc), (sluice_options){.threads = 2});
    sluice_session *session = new_session(model);
    for (int token = 0; token < 20; token++)
        feed_story(session, 0, 1);
    sluice_model_close(model);
    assert_int_equal(regions, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_model_opens_one_region_however_many_tokens_it_writes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
