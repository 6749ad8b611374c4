/* Lets Python drive grammars: one line of JSON in, one out. See tests/support/grammars.py.
 *
 *     probe MODEL.slab
 *     probe tokenizer.json STOP_TOKEN      everything but "generate"
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/os.h"
#include "base/random.h"
#include "base/text_file.h"
#include "runtime/text/grammar/builder.h"
#include "runtime/text/grammar/matcher.h"
#include "runtime/text/text.h"

typedef struct {
    const char *path;
    sluice_text *text;
    sluice_model *model; /* opened when first needed */
    sluice_grammar *grammar;
    sluice_error error;
} probe;

static json_int_t integer_in(const json_t *command, const char *key) {
    return json_integer_value(json_object_get(command, key));
}

static bool is_allowed(const uint32_t *mask, uint32_t id) {
    return mask[id / 32] >> id % 32 & 1;
}

static void keep_note(void *notes, const char *line) {
    json_array_append_new(notes, json_string(line));
}

/* Free text up to a marker, and then the document. */
static sluice_grammar *after_marker(probe *self, const char *marker, const char *schema) {
    grammar_builder *builder = grammar_builder_new(self->text, NULL, &self->error);
    if (!builder)
        return NULL;
    json_t *root = json_from(schema);
    grammar_part document = grammar_json(builder, &(grammar_schema){root, .name = "the schema"});
    json_decref(root);
    return grammar_finish(builder,
                          GRAMMAR_SEQUENCE(builder, grammar_text_through(builder, marker, NULL), document),
                          &self->error);
}

static json_t *compile(probe *self, const json_t *command) {
    const char *schema = json_string_value(json_object_get(command, "schema"));
    const char *marker = json_string_value(json_object_get(command, "after"));
    unsigned flags = json_is_true(json_object_get(command, "lenient")) ? SLUICE_SCHEMA_LENIENT : 0;
    json_t *notes = json_array();
    sluice_monitor monitor = {.note = keep_note, .context = notes};
    sluice_grammar_free(self->grammar);
    double start = os_seconds();
    self->grammar = marker ? after_marker(self, marker, schema)
                           : sluice_grammar_from_schema(self->text, schema, strlen(schema), flags, &monitor,
                                                        &self->error);
    return json_pack("{sosfsIsI}", "notes", notes, "seconds", os_seconds() - start, "bytes",
                     (json_int_t)sluice_grammar_bytes(self->grammar), "generation_bytes",
                     (json_int_t)sluice_grammar_generation_bytes(self->grammar));
}

static const char *string_in(const json_t *command, const char *key) {
    return json_string_value(json_object_get(command, key));
}

/* The grammar of a whole reply, under a template. */
static json_t *compile_reply(probe *self, const json_t *command) {
    const char *template = string_in(command, "template");
    sluice_chat chat = {string_in(command, "messages"), string_in(command, "tools"),
                        string_in(command, "variables")};
    sluice_reply_rules rules = {
        string_in(command, "schema"), json_is_true(json_object_get(command, "must_call")),
        string_in(command, "tool"), json_is_true(json_object_get(command, "single_call"))};
    json_t *notes = json_array();
    sluice_grammar_free(self->grammar);
    self->grammar = NULL;
    double start = os_seconds();
    if (sluice_text_set_template(self->text, template, strlen(template), &self->error))
        sluice_reply_grammar(self->text, &chat, &rules,
                             &(sluice_monitor){.note = keep_note, .context = notes}, &self->grammar,
                             &self->error);
    return json_pack("{sosfsI}", "notes", notes, "seconds", os_seconds() - start, "bytes",
                     (json_int_t)sluice_grammar_bytes(self->grammar));
}

static json_t *hexadecimal(const uint32_t *mask, size_t words) {
    byte_buffer text = {0};
    while (words-- > 0)
        buffer_printf(&text, "%08x", mask[words]);
    json_t *string = json_string(buffer_text(&text));
    buffer_free(&text);
    return string;
}

/* Takes tokens for as long as the masks allow them. */
static json_t *follow(probe *self, matcher *reply, const json_t *command) {
    const json_t *ids = json_object_get(command, "follow");
    json_t *seconds = json_array(), *masks = json_array();
    size_t count = 0;
    for (; count < json_array_size(ids); count++) {
        int32_t id = (int32_t)json_integer_value(json_array_get(ids, count));
        double start = os_seconds();
        const uint32_t *mask = matcher_mask(reply, &self->error);
        double elapsed = os_seconds() - start;
        if (mask && json_is_true(json_object_get(command, "masks")))
            json_array_append_new(masks, hexadecimal(mask, self->grammar->trie->words));
        start = os_seconds();
        if (!mask || !is_allowed(mask, (uint32_t)id) || !matcher_take(reply, id, &self->error))
            break;
        json_array_append_new(seconds, json_real(elapsed + os_seconds() - start));
    }
    return json_pack("{sIsoso}", "allowed", (json_int_t)count, "seconds", seconds, "masks", masks);
}

/* Any allowed token; one that closes something is favored, or no string would end. */
static int32_t draw(const probe *self, const uint32_t *mask, random_state *random) {
    double total = 0;
    int32_t chosen = NO_TOKEN;
    for (uint32_t id = 0; id < self->text->info.vocabulary; id++) {
        if (!is_allowed(mask, id))
            continue;
        marked_text token = tokenizer_bytes(self->text->tokenizer, (int32_t)id);
        double weight = token.size == 1 && *token.bytes && strchr("\"]},@", *token.bytes) ? 20 : 1;
        if (random_unit(random) * (total += weight) < weight)
            chosen = (int32_t)id;
    }
    return chosen;
}

static json_t *wander(probe *self, matcher *reply, const json_t *command) {
    random_state random = {(uint64_t)integer_in(command, "wander")};
    json_t *ids = json_deep_copy(json_object_get(command, "start"));
    for (size_t i = 0; i < json_array_size(ids); i++)
        matcher_take(reply, (int32_t)json_integer_value(json_array_get(ids, i)), &self->error);
    bool ended = false;
    while (!ended && (json_int_t)json_array_size(ids) < integer_in(command, "max_tokens")) {
        const uint32_t *mask = matcher_mask(reply, &self->error);
        int32_t id = mask ? draw(self, mask, &random) : NO_TOKEN;
        if (!mask || !matcher_take(reply, id, &self->error))
            break;
        json_array_append_new(ids, json_integer(id));
        ended = text_is_stop_id(self->text, id);
    }
    return json_pack("{sosb}", "ids", ids, "ended", ended);
}

static json_t *generate_in(probe *self, sluice_session *session, const sluice_request *request) {
    sluice_generation *generation = sluice_generation_begin(self->text, session, request, &self->error);
    bool ok = generation && sluice_generation_set_grammar(generation, self->grammar, &self->error);
    while (ok && !sluice_generation_is_done(generation))
        ok = sluice_generations_step(&generation, 1, &self->error);
    if (!generation)
        return json_object();
    sluice_draft_stats drafts = sluice_generation_draft_stats(generation);
    sluice_outcome outcome;
    if (!sluice_generation_end(generation, &outcome, &self->error))
        return json_object();
    json_t *answer =
        json_pack("{ss%sbsIsfsIsIsI}", "text", outcome.text, outcome.size, "ended",
                  outcome.finish == SLUICE_FINISH_STOP_ID, "tokens", (json_int_t)outcome.count, "seconds",
                  outcome.decode_seconds, "passes", (json_int_t)drafts.passes, "drafted",
                  (json_int_t)drafts.drafted, "accepted", (json_int_t)drafts.accepted);
    sluice_outcome_free(&outcome);
    return answer;
}

/* With the model, through the public interface. */
static json_t *generate(probe *self, const json_t *command) {
    const json_t *prompt = json_object_get(command, "generate");
    sluice_sampling sampling = {.temperature =
                                    (float)json_number_value(json_object_get(command, "temperature")),
                                .seed = (uint64_t)integer_in(command, "seed")};
    sluice_request request = {.max_tokens = (size_t)integer_in(command, "max_tokens"), .sampling = &sampling};
    sluice_options options = {.threads = 1, .gpu = "off", .forget_heat = true};
    int32_t *ids = NULL;
    sluice_session *session = NULL;
    bool ok = (self->model || (self->model = sluice_model_open_with_drafts(
                                   self->path, &options, SLUICE_DRAFT_LOOKUP, &self->error))) &&
              sluice_encode(self->text, json_string_value(prompt), json_string_length(prompt), 0, &ids,
                            &request.prompt_count, &self->error) &&
              (session = sluice_model_session_for(self->model, ids, request.prompt_count, &self->error));
    request.prompt = ids;
    json_t *answer = ok ? generate_in(self, session, &request) : json_object();
    sluice_text_free(ids);
    return answer;
}

static json_t *answer_to(probe *self, const json_t *command) {
    if (json_object_get(command, "template"))
        return compile_reply(self, command);
    if (json_object_get(command, "schema"))
        return compile(self, command);
    if (json_object_get(command, "generate"))
        return generate(self, command);
    matcher *reply = matcher_create(self->grammar, &self->error);
    json_t *answer = !reply                               ? json_object()
                     : json_object_get(command, "follow") ? follow(self, reply, command)
                                                          : wander(self, reply, command);
    matcher_destroy(reply);
    return answer;
}

static sluice_text *open_tokenizer(const char *path, const char *stop_token, sluice_error *error) {
    byte_buffer data = {0}, config = {0};
    buffer_printf(&config, "{\"eos_token\": \"%s\"}", stop_token);
    sluice_text *text = NULL;
    if (file_read_all(path, GIB, &data, error)) {
        text_sources sources = {.tokenizer = {data.data, NULL, data.size},
                                .tokenizer_config = marked_trusted(buffer_text(&config))};
        text = text_load(path, &sources, error);
    }
    if (text) /* a budget in which the trie surely stays */
        text->model_vocabulary = 2 * text->info.vocabulary;
    buffer_free(&data);
    buffer_free(&config);
    return text;
}

int main(int count, char **arguments) {
    probe self = {.path = count > 1 ? arguments[1] : ""};
    self.text = count > 2 ? open_tokenizer(self.path, arguments[2], &self.error)
                          : sluice_text_open(self.path, &self.error);
    if (!self.text) {
        fprintf(stderr, "%s\n", self.error.message);
        return 1;
    }
    for (json_t *command; (command = json_loadf(stdin, JSON_DISABLE_EOF_CHECK, NULL));) {
        self.error.status = SLUICE_OK;
        json_t *answer = answer_to(&self, command);
        if (self.error.status)
            json_object_set_new(answer, "error", json_string(self.error.message));
        json_dumpf(answer, stdout, 0);
        puts("");
        fflush(stdout);
        json_decref(answer);
        json_decref(command);
    }
    sluice_grammar_free(self.grammar);
    sluice_model_close(self.model);
    sluice_text_close(self.text);
    return 0;
}
