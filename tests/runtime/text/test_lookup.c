/* Guesses from the text so far, on made-up texts. */
#include "tests/support/test.h"

#include "base/random.h"
#include "runtime/text/lookup.h"

enum { GUESSES = 8, ROOM = 3 * LOOKUP_WINDOW };

static int32_t ids[ROOM];
static size_t length;
static float chances[GUESSES];
static lookup *text;
static random_state generator;

static int start(void **state) {
    (void)state;
    length = 0;
    generator = (random_state){1};
    return 0;
}

static int finish(void **state) {
    (void)state;
    lookup_destroy(text);
    return 0;
}

static void add_random(size_t count, uint32_t vocabulary) {
    while (count--)
        ids[length++] = (int32_t)random_below(&generator, vocabulary);
}

static void add_copy(size_t from, size_t count) {
    while (count--)
        ids[length++] = ids[from++];
}

static void end_prompt(void) {
    text = lookup_create(ids, length, ROOM);
    assert_non_null(text);
}

static uint32_t guess(void) {
    return lookup_guess(text, ids, length, chances, GUESSES);
}

static void assert_guesses_from(size_t place) {
    assert_int_equal(guess(), GUESSES);
    assert_memory_equal(ids + length, ids + place, GUESSES * sizeof *ids);
}

static void a_text_that_never_repeats_gets_no_guess(void **state) {
    (void)state;
    ids[length++] = 0;
    end_prompt();
    for (; length < 500; length++) {
        assert_int_equal(guess(), 0);
        ids[length] = (int32_t)length;
    }
}

static void a_copy_is_followed_with_growing_confidence(void **state) {
    (void)state;
    add_random(300, 50000);
    end_prompt();
    add_copy(100, 2);
    assert_guesses_from(102);
    float at_first = chances[0];
    assert_true(at_first < 0.6F && chances[GUESSES - 1] > at_first);
    add_copy(102, 60);
    assert_guesses_from(162);
    assert_true(chances[0] > 0.93F);
}

static void the_reply_is_a_source_too_and_may_run_into_its_guesses(void **state) {
    (void)state;
    add_random(10, 50000);
    end_prompt();
    add_random(3, 50000);
    add_copy(10, 5);
    assert_int_equal(guess(), GUESSES);
    for (size_t i = 0; i < GUESSES; i++)
        assert_int_equal(ids[length + i], ids[10 + (8 + i) % 3]);
}

/* With six tokens, the last two have been together some fifty times since. */
static void a_long_match_is_found_behind_many_short_ones(void **state) {
    (void)state;
    add_random(2000, 6);
    end_prompt();
    add_copy(40, 14);
    assert_guesses_from(54);
}

/* One token is too little for the index, and in a text of forty it would be ambiguous. */
static void a_copy_is_taken_up_again_after_an_edit(void **state) {
    (void)state;
    static const struct { size_t removed, added; } edits[] = {{1, 1}, {1, 3}, {0, 40}, {20, 1}};
    add_random(1000, 40);
    for (size_t i = 0, place = 0; i < COUNT_OF(edits); i++) {
        place += 100 + edits[i].removed;
        ids[place] = 100 + (int32_t)i;
    }
    end_prompt();
    for (size_t i = 0, place = 0; i < COUNT_OF(edits); i++) {
        add_copy(place, 100);
        for (size_t added = 0; added < edits[i].added; added++, length++)
            ids[length] = (int32_t)length;
        place += 100 + edits[i].removed;
        ids[length++] = ids[place];
        assert_guesses_from(place + 1);
        length--;
    }
}

/* Among four tokens there is always a match, and a guess from it is right one time in four. */
static void chances_follow_what_the_reply_shows(void **state) {
    (void)state;
    add_random(1000, 4);
    end_prompt();
    add_random(1, 4);
    double promised = 0, right = 0;
    for (int i = 0; i < 1200; i++) {
        assert_int_equal(guess(), GUESSES);
        int32_t guessed = ids[length];
        add_random(1, 4);
        promised += i >= 200 ? chances[0] : 0;
        right += i >= 200 && guessed == ids[length - 1];
    }
    assert_in_range(right, 200, 300);
    assert_in_range(promised, 200, 300);
}

static void only_the_window_is_searched(void **state) {
    (void)state;
    add_random(LOOKUP_WINDOW + 1000, 1 << 30);
    end_prompt();
    add_random(LOOKUP_WINDOW, 1 << 30);
    add_copy(2000, 10);
    assert_int_equal(guess(), 0);
    size_t just_inside = length - LOOKUP_WINDOW + 100;
    add_copy(just_inside, 10);
    assert_guesses_from(just_inside + 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {
#define TEST(name) cmocka_unit_test_setup_teardown(name, start, finish)
        TEST(a_text_that_never_repeats_gets_no_guess),
        TEST(a_copy_is_followed_with_growing_confidence),
        TEST(the_reply_is_a_source_too_and_may_run_into_its_guesses),
        TEST(a_long_match_is_found_behind_many_short_ones),
        TEST(a_copy_is_taken_up_again_after_an_edit),
        TEST(chances_follow_what_the_reply_shows),
        TEST(only_the_window_is_searched),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
