/* Calls and their results. A step is a message with calls, and what follows it until the assistant speaks
 * again. */
#include "base/hash.h"
#include "runtime/text/adapt/adapter.h"

typedef struct {
    json_t *message, *calls;
    json_t *results; /* one for each call, or null */
    json_t *rest;    /* the step's other messages, and null in place of each result */
} step;

/* ---- Pairing ---- */

static const char *id_in(const json_t *object, const char *key) {
    const char *id = json_string_value(json_member(object, key));
    return id ? id : "";
}

/* For each id, the places of the results that bear it, the last first. */
static bool index_results(adapter *self, const json_t *rest, json_t *places) {
    for (size_t i = json_array_size(rest); i-- > 0;) {
        const json_t *message = json_array_get(rest, i);
        const char *id = id_in(message, "tool_call_id");
        if (!has_role(message, "tool"))
            continue;
        if (!json_member(places, id) && !(allowance_take(self->memory, strlen(id), self->error) &&
                                          adapter_put(self, places, id, adapter_made(self, json_array()))))
            return false;
        if (!adapter_append(self, json_member(places, id), adapter_made(self, json_integer((json_int_t)i))))
            return false;
    }
    return true;
}

static void give_result(step *current, size_t call, size_t place) {
    json_array_set(current->results, call, json_array_get(current->rest, place));
    json_array_set_new(current->rest, place, json_null());
}

/* By id, and then by order, since ids may be missing or repeated. */
static bool pair_results(adapter *self, step *current) {
    json_t *places = adapter_made(self, json_object());
    bool ok = places && index_results(self, current->rest, places);
    for (size_t i = 0; ok && i < json_array_size(current->calls); i++) {
        json_t *waiting = json_member(places, id_in(json_array_get(current->calls, i), "id"));
        size_t count = json_array_size(waiting);
        ok = adapter_append(self, current->results, json_null());
        if (ok && count) {
            give_result(current, i, (size_t)json_integer_value(json_array_get(waiting, count - 1)));
            json_array_remove(waiting, count - 1);
        }
    }
    json_decref(places);
    for (size_t call = 0, place = 0;
         ok && call < json_array_size(current->results) && place < json_array_size(current->rest);) {
        if (!json_is_null(json_array_get(current->results, call)))
            call++;
        else if (has_role(json_array_get(current->rest, place), "tool"))
            give_result(current, call, place);
        else
            place++;
    }
    return ok;
}

/* ---- Ids ---- */

enum { MISTRAL_ID_LENGTH = 9 };
static const char ALPHANUMERIC[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

static void append_mistral_id(byte_buffer *out, const char *given, size_t number) {
    if (strlen(given) == MISTRAL_ID_LENGTH && strspn(given, ALPHANUMERIC) == MISTRAL_ID_LENGTH) {
        buffer_append_text(out, given);
        return;
    }
    uint64_t hash = hash_seeded(given, strlen(given), number);
    for (int i = 0; i < MISTRAL_ID_LENGTH; i++, hash /= sizeof ALPHANUMERIC - 1)
        buffer_append_byte(out, ALPHANUMERIC[hash % (sizeof ALPHANUMERIC - 1)]);
}

/* The id that the model knows for a call. It never depends on later messages, so prompts keep their prefix.
 */
static json_t *id_for(adapter *self, json_t *call, size_t number) {
    const char *given = id_in(call, "id");
    byte_buffer id = {0};
    if (self->style->ids == IDS_OF_KIMI)
        buffer_printf(&id, "functions.%s:%zu", id_in(function_of(call), "name"), number);
    else if (self->style->ids == IDS_OF_MISTRAL)
        append_mistral_id(&id, given, number);
    else if (!*given)
        buffer_printf(&id, "call_%zu", number);
    else
        return json_incref(json_member(call, "id"));
    return adapter_string(self, &id);
}

/* `earlier` counts the calls of the steps before. */
static bool label_calls(adapter *self, const step *current, size_t earlier) {
    /* Kimi's first template writes a call's id itself, and counts within the message. */
    size_t first = self->style->ids == IDS_OF_KIMI && has_quirk(self, DROPS_CALL_IDS) ? 0 : earlier;
    for (size_t i = 0; i < json_array_size(current->calls); i++) {
        json_t *call = json_array_get(current->calls, i), *result = json_array_get(current->results, i);
        if (!adapter_put(self, call, "id", id_for(self, call, first + i)))
            return false;
        if (json_is_null(result))
            continue;
        if (!adapter_put(self, result, "tool_call_id", json_incref(json_member(call, "id"))) ||
            (has_quirk(self, NEEDS_RESULT_NAMES) && !json_member(result, "name") &&
             !adapter_put(self, result, "name", json_incref(json_member(function_of(call), "name")))))
            return false;
    }
    return true;
}

/* ---- Writing a step ---- */

static bool add_as_user(adapter *self, json_t *result, json_t *out) {
    byte_buffer text = {0};
    buffer_append_text(&text, "<tool_response>\n");
    bool ok = append_untrusted(self, &text, json_member(result, "content"));
    buffer_append_text(&text, "\n</tool_response>");
    ok = ok && adapter_append(self, out, adapter_message(self, "user", adapter_string(self, &text)));
    buffer_free(&text);
    return ok;
}

/* Skips null. A tool's result goes to the user if the template has one of `quirks`. */
static bool add_message(adapter *self, json_t *message, unsigned quirks, json_t *out) {
    if (has_role(message, "tool") && has_quirk(self, quirks))
        return add_as_user(self, message, out);
    return json_is_null(message) || adapter_append(self, out, json_incref(message));
}

static bool add_stray(adapter *self, json_t *message, json_t *out) {
    /* These families' ids come from a call, so without one there is none. */
    bool lacks_id = self->style->ids != IDS_AS_GIVEN && has_role(message, "tool");
    return lacks_id ? add_as_user(self, message, out)
                    : add_message(self, message, DROPS_RESULTS | DROPS_STRAY_RESULTS, out);
}

static bool spell_calls(adapter *self, const step *current) {
    byte_buffer text = {0};
    append_string(&text, json_member(current->message, "content"));
    buffer_append_text(&text, text.size ? "\n" : "");
    bool ok = append_calls(self, &text, current->calls) &&
              adapter_put(self, current->message, "content", adapter_string(self, &text));
    buffer_free(&text);
    return ok;
}

/* Takes over `message` and adds it, with these of the step's calls as its own. */
static bool add_calls(adapter *self, const step *current, size_t from, size_t to, json_t *message,
                      json_t *out) {
    bool ok = adapter_append(self, out, message) &&
              adapter_put(self, message, "tool_calls", adapter_made(self, json_array()));
    for (size_t i = from; ok && i < to; i++)
        ok = adapter_append(self, json_member(message, "tool_calls"),
                            json_incref(json_array_get(current->calls, i)));
    bool wants_null = has_quirk(self, WANTS_NULL_BESIDE_CALLS);
    return ok && (!wants_null || json_string_length(json_member(message, "content")) ||
                  adapter_put(self, message, "content", json_null()));
}

static bool add_step(adapter *self, const step *current, json_t *out) {
    bool are_spelled = has_quirk(self, DROPS_CALLS);
    bool is_apart = are_spelled || (has_quirk(self, DROPS_CONTENT_OR_CALLS) &&
                                    json_string_length(json_member(current->message, "content")));
    if (is_apart)
        json_object_del(current->message, "tool_calls");
    bool ok = (!are_spelled || spell_calls(self, current)) &&
              (!is_apart || adapter_append(self, out, json_incref(current->message)));
    size_t count = json_array_size(current->calls), at_once = has_quirk(self, DROPS_SECOND_CALL) ? 1 : count;
    for (size_t from = 0; ok && from < count; from += at_once) {
        if (!are_spelled) {
            json_t *message = from || is_apart ? adapter_message(self, "assistant", adapter_word(self, ""))
                                               : json_incref(current->message);
            ok = add_calls(self, current, from, from + at_once, message, out);
        }
        for (size_t i = from; ok && i < from + at_once; i++)
            ok = add_message(self, json_array_get(current->results, i), DROPS_RESULTS, out);
    }
    for (size_t i = 0; ok && i < json_array_size(current->rest); i++)
        ok = add_stray(self, json_array_get(current->rest, i), out);
    return ok;
}

/* Takes the step that begins at `*at`, and moves that past it. */
static bool adapt_step(adapter *self, const json_t *messages, size_t *at, size_t *call_count, json_t *out) {
    json_t *message = json_array_get(messages, (*at)++);
    step current = {message, json_incref(json_member(message, "tool_calls")), json_array(), json_array()};
    bool ok = (current.results && current.rest) || fail_memory(self->error);
    while (ok && *at < json_array_size(messages) && !has_role(json_array_get(messages, *at), "assistant"))
        ok = adapter_append(self, current.rest, json_incref(json_array_get(messages, (*at)++)));
    ok = ok && pair_results(self, &current) && label_calls(self, &current, *call_count) &&
         add_step(self, &current, out);
    *call_count += json_array_size(current.calls);
    json_decref(current.calls);
    json_decref(current.results);
    json_decref(current.rest);
    return ok;
}

bool adapt_calls(adapter *self, const json_t *messages, json_t *out) {
    bool ok = true;
    for (size_t at = 0, call_count = 0; ok && at < json_array_size(messages);)
        ok = json_member(json_array_get(messages, at), "tool_calls")
                 ? adapt_step(self, messages, &at, &call_count, out)
                 : add_stray(self, json_array_get(messages, at++), out);
    return ok;
}
