#include "runtime/store/copies.h"
#include "tests/support/test.h"

static void reads_are_shared_by_speed(void **state) {
    (void)state;
    copy_set copies = {.each = {{.bytes = 1e9, .seconds = 1}, {.bytes = 3e9, .seconds = 1}}, .count = 2};
    for (int read = 0; read < 40; read++)
        copies_start_read(&copies, copies_choose(&copies, 0, MIB), MIB);
    assert_int_equal(copies.each[0].queued, 10 * MIB);
    assert_int_equal(copies_choose(&copies, 1 << 1, MIB), 0);
    assert_int_equal(copies_choose(&copies, 3, MIB), NO_COPY);
}

static void a_read_is_divided_so_that_its_shares_end_together(void **state) {
    (void)state;
    copy_set copies = {.each = {{.bytes = 1e9, .seconds = 1}, {.bytes = 3e9, .seconds = 1}}, .count = 2};
    uint64_t shares[MAX_COPIES];
    copies_divide(&copies, 16 * MIB, shares);
    assert_true(shares[0] == 4 * MIB && shares[1] == 12 * MIB);
    copies.each[1].queued = 48 * MIB;
    copies_divide(&copies, 8 * MIB, shares);
    assert_true(shares[0] == 8 * MIB && shares[1] == 0);

    copies.each[1].queued = 0;
    for (uint64_t size = 4 * KIB; size < 40 * MIB; size += size / 3 / (4 * KIB) * 4 * KIB + 4 * KIB) {
        copies_divide(&copies, size, shares);
        assert_int_equal(shares[0] + shares[1], size);
        assert_true(!shares[0] || !shares[1] || (shares[0] % (64 * KIB) == 0 && shares[0] >= 256 * KIB));
    }
}

static void a_slow_read_sends_the_next_elsewhere(void **state) {
    (void)state;
    copy_set copies = {.each = {{.bytes = 2e6, .seconds = 1e-3}, {.bytes = 2e6, .seconds = 1e-3}},
                       .count = 2};
    assert_int_equal(copies_choose(&copies, 0, MIB), 0);
    copies_start_read(&copies, 0, MIB);
    os_sleep(10000000);
    copies_end_read(&copies, 0, MIB, true);
    assert_int_equal(copies_choose(&copies, 0, MIB), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_are_shared_by_speed),
        cmocka_unit_test(a_read_is_divided_so_that_its_shares_end_together),
        cmocka_unit_test(a_slow_read_sends_the_next_elsewhere),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
