/* JSON leaves a choice at nearly every byte: white space, or an escape in place of a letter. So text counts
 * as forced if those are the only choices, and the reply's own habits settle them. */
#include "runtime/text/grammar/forced.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "runtime/text/grammar/plain.h"

enum { MAX_RECENT_BYTES = 1024, MAX_FORCED_BYTES = 128 };

typedef struct {
    term_pool *terms;
    term state;
    char text[MAX_RECENT_BYTES + MAX_FORCED_BYTES]; /* the end of the reply, and then what is forced */
    size_t last_token, forced, size;                /* where those begin, and the end */
} guess;

static bool is_space(int byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

static void recall(guess *self, const tokenizer *model_tokenizer, const int32_t *reply, size_t count) {
    size_t first = count;
    for (size_t size = 0; first > 0; first--)
        if ((size += max_u64(tokenizer_bytes(model_tokenizer, reply[first - 1]).size, 1)) > MAX_RECENT_BYTES)
            break;
    for (; first < count; first++) {
        marked_text token = tokenizer_bytes(model_tokenizer, reply[first]);
        memcpy(self->text + (self->last_token = self->size), token.bytes, token.size);
        self->size += token.size;
    }
    self->forced = self->size;
}

static bool append(guess *self, uint8_t byte) {
    term next =
        self->size < self->forced + MAX_FORCED_BYTES ? term_after(self->terms, self->state, byte) : NOTHING;
    if (next == NOTHING)
        return false;
    self->state = next;
    if (byte != ADDED_TOKEN_BYTE)
        self->text[self->size++] = (char)byte;
    return true;
}

/* ---- White space ---- */

/* Sets `*habit` to the white space that last followed this punctuation before `end`, if it has occurred. The
 * space after a brace is a guide to that after a comma. */
static void find_habit(const guess *self, size_t end, char punctuation, marked_text *habit) {
    const char *text = self->text;
    for (size_t at = end; at-- > 0;) {
        size_t after = at + 1;
        if (text[at] != punctuation && !(punctuation == ',' && text[at] == '{' && is_space(text[after])))
            continue;
        while (after < end && is_space(text[after]))
            after++;
        /* The quotes tell it from punctuation inside a string. */
        if (punctuation == ':' ? at > 0 && text[at - 1] == '"' : text[after] == '"') {
            *habit = (marked_text){text + at + 1, NULL, after - at - 1};
            return;
        }
    }
}

/* Completes the white space at the end of the text. False if there is no telling how. */
static bool append_space(guess *self) {
    size_t start = self->size;
    while (start > 0 && is_space(self->text[start - 1]))
        start--;
    if (start == 0)
        return false;
    char punctuation = self->text[start - 1];
    marked_text written = {self->text + start, NULL, self->size - start}, habit = marked_trusted(" ");
    bool separates = punctuation == ':' || punctuation == ',';
    if (!separates && !memchr(self->text, '\n', self->size))
        return punctuation != '{' || start > 1;
    find_habit(self, start - 1, ':', &habit);
    if (punctuation == ',')
        find_habit(self, start - 1, ',', &habit);
    if (!separates || !marked_starts_with(habit, written))
        return written.size > 0 && written.bytes[written.size - 1] != '\n';
    for (size_t i = written.size; i < habit.size; i++)
        if (!append(self, (uint8_t)habit.bytes[i]))
            return false;
    return true;
}

/* ---- Bytes ---- */

typedef struct {
    uint32_t spaces, others; /* how many are allowed, not counting a backslash */
    uint8_t space, other;    /* one of each */
} choices;

static choices choices_of(guess *self) {
    choices found = {0};
    for (uint32_t byte = 0, last; byte <= UINT8_MAX && !self->terms->quota->failure; byte = last + 1) {
        last = UINT8_MAX;
        if (term_derive(self->terms, self->state, byte, &last) == NOTHING)
            continue;
        for (; byte <= last; byte++) {
            if (is_space((int)byte))
                found = (choices){found.spaces + 1, found.others, (uint8_t)byte, found.other};
            else if (byte != '\\')
                found = (choices){found.spaces, found.others + 1, found.space, (uint8_t)byte};
        }
    }
    return found;
}

static bool append_forced(guess *self) {
    enum { MAX_VALUE_STARTS = 17 }; /* of JSON's values; with more choices, this is free text */
    if (term_at(self->terms, self->state).nullable)
        return false;
    choices next = choices_of(self);
    if (next.spaces + next.others <= 1)
        return append(self, next.spaces ? next.space : next.others ? next.other : '\\');
    return next.spaces > 1 && next.others <= MAX_VALUE_STARTS && append_space(self) && next.others == 1 &&
           append(self, next.other);
}

/* ---- Tokens ---- */

/* Encodes the text from `from` on, for that decides how what is forced begins. No tokens result unless one
 * begins just there. */
static size_t encode_from(const guess *self, const tokenizer *model_tokenizer, size_t from, int32_t *tokens,
                          size_t capacity) {
    marked_text text = {self->text + from, NULL, utf8_valid_prefix(self->text + from, self->size - from)};
    allowance memory = {.limit = FORCED_TOKENS_BYTES};
    id_list ids = {0};
    size_t count = 0, wanted = saturating_sub(from + text.size, self->forced), size = 0;
    if (wanted && tokenizer_encode(model_tokenizer, text, &ids, &memory, NULL))
        while (count < ids.count && size < wanted)
            size += tokenizer_bytes(model_tokenizer, ids.ids[ids.count - ++count]).size;
    size_t kept = size == wanted ? min_u64(count, capacity) : 0;
    if (kept)
        memcpy(tokens, ids.ids + ids.count - count, kept * sizeof *tokens);
    free(ids.ids);
    return kept;
}

size_t forced_tokens(term_pool *terms, term state, const tokenizer *model_tokenizer, const int32_t *reply,
                     size_t count, int32_t *tokens, size_t capacity) {
    guess self = {.terms = terms, .state = state};
    recall(&self, model_tokenizer, reply, count);
    while (append_forced(&self))
        continue;
    size_t found = encode_from(&self, model_tokenizer, self.last_token, tokens, capacity);
    return found ? found : encode_from(&self, model_tokenizer, self.forced, tokens, capacity);
}
