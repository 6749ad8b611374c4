#include "tools/server/request.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"

enum { ANY_ENDPOINT = ENDPOINT_CHAT | ENDPOINT_TEXT, DEFAULT_TEXT_TOKENS = 16 };
enum { BODY_BYTES_PER_VALUE = 64 };

#define MAKE_ROOM "shorten it, or start the server with a larger --ctx"

typedef struct {
    const server *owner;
    completion_request *request;
    json_t *body, *variables;
    allowance *memory;
    uint64_t tree_bytes; /* taken from it for those two */
    sluice_error *error;
} reader;

typedef struct parameter parameter;

struct parameter {
    const char *name;
    unsigned endpoints;
    bool (*read)(reader *in, const parameter *row, json_t *value); /* NULL if it has no effect on a reply */
    size_t offset;                                                 /* into the request */
    double min, max;
    const char *only; /* the one value that can be honoured, as JSON */
};

static void *field_of(const reader *in, const parameter *row) {
    return (char *)in->request + row->offset;
}

static bool must_be(const reader *in, const parameter *row, const char *wanted) {
    return fail(in->error, SLUICE_E_ARGUMENT, "'%s' must be %s", row->name, wanted);
}

static bool read_flag(reader *in, const parameter *row, json_t *value) {
    *(bool *)field_of(in, row) = json_is_true(value);
    return json_is_boolean(value) || must_be(in, row, "true or false");
}

static bool read_real(reader *in, const parameter *row, json_t *value) {
    double number = json_number_value(value);
    if (!json_is_number(value) || number < row->min || number > row->max)
        return fail(in->error, SLUICE_E_ARGUMENT, "'%s' must be a number from %g to %g", row->name, row->min,
                    row->max);
    *(float *)field_of(in, row) = (float)number;
    return true;
}

/* A negative number, such as vLLM's top_k of -1, becomes 0. */
static bool read_count(reader *in, const parameter *row, json_t *value) {
    int64_t number;
    if (!json_as_integer(value, &number) || (double)number < row->min || (double)number > row->max)
        return fail(in->error, SLUICE_E_ARGUMENT, "'%s' must be a whole number from %.0f to %.0f", row->name,
                    row->min, row->max);
    *(uint32_t *)field_of(in, row) = number < 0 ? 0 : (uint32_t)min_u64((uint64_t)number, UINT32_MAX);
    return true;
}

/* Clients of llama.cpp and LM Studio send -1 for no limit. */
static bool read_limit(reader *in, const parameter *row, json_t *value) {
    in->request->job.max_tokens = 0;
    return json_number_value(value) == -1 || read_count(in, row, value);
}

static bool read_only(reader *in, const parameter *row, json_t *value) {
    json_t *honoured = json_from(row->only);
    bool are_numbers = json_is_number(value) && json_is_number(honoured);
    bool same =
        are_numbers ? json_number_value(value) == json_number_value(honoured) : json_equal(value, honoured);
    json_decref(honoured);
    return same ||
           fail(in->error, SLUICE_E_UNSUPPORTED, "'%s' can only be %s on this server", row->name, row->only);
}

static bool read_seed(reader *in, const parameter *row, json_t *value) {
    int64_t seed;
    if (!json_as_integer(value, &seed))
        return must_be(in, row, "a whole number");
    in->request->job.sampling.seed = (uint64_t)seed;
    return true;
}

static bool read_text_logprobs(reader *in, const parameter *row, json_t *value) {
    in->request->job.sampling.logprobs = !json_is_false(value);
    return json_is_false(value) || read_count(in, row, value);
}

static bool read_stream_options(reader *in, const parameter *row, json_t *value) {
    return json_is_object(value)
               ? json_get_bool(value, "include_usage", &in->request->include_usage, in->error)
               : must_be(in, row, "an object");
}

static bool read_parallel_calls(reader *in, const parameter *row, json_t *value) {
    in->request->job.single_tool_call = json_is_false(value);
    return json_is_boolean(value) || must_be(in, row, "true or false");
}

static bool read_stop(reader *in, const parameter *row, json_t *value) {
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    for (size_t i = 0; i < count; i++) {
        json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        size_t length = json_string_length(item);
        if (i == MAX_STOP_STRINGS || length == 0 || length > MAX_STOP_LENGTH ||
            length != strlen(json_string_value(item)))
            return fail(in->error, SLUICE_E_ARGUMENT, "'%s' takes up to %d strings of 1 to %d bytes",
                        row->name, MAX_STOP_STRINGS, MAX_STOP_LENGTH);
        if (!allowance_take(in->memory, length, in->error))
            return false;
        if (!(in->request->job.stop_strings[i] = string_copy(json_string_value(item))))
            return fail_memory(in->error);
        in->request->job.stop_string_count++;
    }
    return true;
}

static bool read_biases(reader *in, const parameter *row, json_t *value) {
    if (!json_is_object(value) || json_object_size(value) > MAX_LOGIT_BIASES)
        return fail(in->error, SLUICE_E_ARGUMENT, "'%s' must be an object of up to %d token ids", row->name,
                    MAX_LOGIT_BIASES);
    completion_request *request = in->request;
    if (!allowance_take(in->memory, json_object_size(value) * sizeof *request->job.biases, in->error))
        return false;
    request->job.sampling.biases = request->job.biases =
        calloc(json_object_size(value) + 1, sizeof *request->job.biases);
    if (!request->job.biases)
        return fail_memory(in->error);
    const char *key;
    json_t *bias;
    json_object_foreach(value, key, bias) {
        unsigned long long id = strtoull(key, NULL, 10);
        if (!key[0] || key[strspn(key, "0123456789")] || id >= in->owner->info->vocabulary ||
            !json_is_number(bias) || fabs(json_number_value(bias)) > 100)
            return must_be(in, row, "a map from this model's token ids to numbers from -100 to 100");
        request->job.biases[request->job.sampling.bias_count++] =
            (sluice_logit_bias){(int32_t)id, (float)json_number_value(bias)};
    }
    return true;
}

static bool is_word(const json_t *value, const char *word) {
    return json_is_string(value) && !strcmp(json_string_value(value), word);
}

static bool write_part(reader *in, byte_buffer *part, const json_t *value) {
    bool ok = json_append_within(part, value, JSON_COMPACT, in->memory, in->error);
    in->request->text_bytes += part->size;
    return ok;
}

static bool read_messages(reader *in, const parameter *row, json_t *value) {
    return json_array_size(value) ? write_part(in, &in->request->messages, value)
                                  : must_be(in, row, "an array of at least one message");
}

static bool read_tools(reader *in, const parameter *row, json_t *value) {
    if (!json_is_array(value))
        return must_be(in, row, "an array");
    for (size_t i = 0; i < json_array_size(value); i++) {
        json_t *function = json_member(json_array_get(value, i), "function");
        if (!json_is_string(json_member(function, "name")))
            return must_be(in, row, "an array of {\"type\": \"function\", \"function\": {\"name\": ...}}");
        if (json_is_true(json_member(function, "strict")))
            return fail(in->error, SLUICE_E_UNSUPPORTED,
                        "this server cannot force arguments to follow a schema; leave out \"strict\": true");
    }
    if (!json_array_size(value) || is_word(json_member(in->body, "tool_choice"), "none"))
        return true;
    in->request->tools_bytes = json_tree_bytes(value);
    return write_part(in, &in->request->tools, value);
}

static bool read_tool_choice(reader *in, const parameter *row, json_t *value) {
    return is_word(value, "auto") || is_word(value, "none") ||
           fail(in->error, SLUICE_E_UNSUPPORTED, "'%s' can only be \"auto\" or \"none\" on this server",
                row->name);
}

static bool read_variables(reader *in, const parameter *row, json_t *value) {
    if (!json_is_object(value))
        return must_be(in, row, "an object");
    uint64_t bytes = json_tree_bytes(value);
    if (!allowance_take(in->memory, bytes, in->error))
        return false;
    in->tree_bytes += bytes;
    return json_object_update(in->variables, value) == 0 || fail_memory(in->error);
}

static bool read_effort(reader *in, const parameter *row, json_t *value) {
    if (!json_is_string(value))
        return must_be(in, row, "a string such as \"low\"");
    json_t *variables =
        is_word(value, "none") ? json_from(THINKING_OFF) : json_pack("{s:O}", row->name, value);
    return json_object_update_new(in->variables, variables) == 0 || fail_memory(in->error);
}

static bool check_prompt_bytes(const server *owner, size_t size, sluice_error *error) {
    return size <= longest_useful_text(owner->info->context) ||
           fail(error, SLUICE_E_CONTEXT,
                "the prompt has %zu bytes, too many for a context of %u tokens; " MAKE_ROOM, size,
                (unsigned)owner->info->context);
}

static bool encode_chat(const server *owner, completion_request *request, const allowance *memory,
                        sluice_error *error) {
    sluice_chat chat = request_chat(request);
    sluice_text_limit_memory(owner->text, allowance_left(memory));
    if (request->text_bytes > longest_useful_text(owner->info->context)) {
        char *prompt; /* may be far shorter: templates drop old reasoning */
        size_t size;
        if (!sluice_chat_render(owner->text, &chat, &prompt, &size, error))
            return false;
        sluice_text_free(prompt);
        if (!check_prompt_bytes(owner, size, error))
            return false;
    }
    return sluice_chat_encode(owner->text, &chat, &request->job.prompts->ids, &request->job.prompts->count,
                              error);
}

static bool encode_text(reader *in, const json_t *string) {
    token_list *prompt = in->request->job.prompts;
    in->request->text_bytes = json_string_length(string);
    sluice_text_limit_memory(in->owner->text, allowance_left(in->memory));
    return check_prompt_bytes(in->owner, json_string_length(string), in->error) &&
           sluice_encode(in->owner->text, json_string_value(string), json_string_length(string),
                         SLUICE_ENCODE_START, &prompt->ids, &prompt->count, in->error) &&
           allowance_take(in->memory, prompt->count * sizeof *prompt->ids, in->error);
}

static bool read_prompt(reader *in, const parameter *row, json_t *value) {
    token_list *prompt = in->request->job.prompts;
    if (json_array_size(value) == 1 && !json_is_number(json_array_get(value, 0)))
        value = json_array_get(value, 0);
    if (json_is_string(value))
        return encode_text(in, value);
    if (!allowance_take(in->memory, json_array_size(value) * sizeof *prompt->ids, in->error))
        return false;
    *prompt = (token_list){.ids = calloc(json_array_size(value) + 1, sizeof(int32_t)), .parsed = true};
    if (!prompt->ids)
        return fail_memory(in->error);
    int64_t id;
    while (prompt->count < json_array_size(value) &&
           json_as_integer(json_array_get(value, prompt->count), &id) && id >= 0 &&
           id < in->owner->info->vocabulary)
        prompt->ids[prompt->count++] = (int32_t)id;
    return (json_is_array(value) && prompt->count == json_array_size(value)) ||
           must_be(in, row, "one string, or one array of this model's token ids");
}

#define INTO(member, least, most)                                                                            \
    .offset = offsetof(completion_request, member), .min = (least), .max = (most)

static const parameter parameters[] = {
    {"messages", ENDPOINT_CHAT, .read = read_messages},
    {"prompt", ENDPOINT_TEXT, .read = read_prompt},
    {"n", ANY_ENDPOINT, read_count, INTO(job.choices, 1, MAX_CHOICES)},
    {"stream", ANY_ENDPOINT, read_flag, INTO(job.stream, 0, 0)},
    {"stream_options", ANY_ENDPOINT, .read = read_stream_options},
    {"max_tokens", ANY_ENDPOINT, read_limit, INTO(job.max_tokens, 1, 1e15)},
    {"max_completion_tokens", ANY_ENDPOINT, read_limit, INTO(job.max_tokens, 1, 1e15)},
    {"stop", ANY_ENDPOINT, .read = read_stop},
    {"ignore_eos", ANY_ENDPOINT, read_flag, INTO(job.ignore_stop_ids, 0, 0)},

    {"temperature", ANY_ENDPOINT, read_real, INTO(job.sampling.temperature, 0, 2)},
    {"top_p", ANY_ENDPOINT, read_real, INTO(job.sampling.top_p, 0, 1)},
    {"top_k", ANY_ENDPOINT, read_count, INTO(job.sampling.top_k, -1, INT32_MAX)},
    {"min_p", ANY_ENDPOINT, read_real, INTO(job.sampling.min_p, 0, 1)},
    {"presence_penalty", ANY_ENDPOINT, read_real, INTO(job.sampling.presence_penalty, -2, 2)},
    {"frequency_penalty", ANY_ENDPOINT, read_real, INTO(job.sampling.frequency_penalty, -2, 2)},
    {"repetition_penalty", ANY_ENDPOINT, read_real, INTO(job.sampling.repetition_penalty, 0, 10)},
    {"repeat_penalty", ANY_ENDPOINT, read_real, INTO(job.sampling.repetition_penalty, 0, 10)},
    {"seed", ANY_ENDPOINT, .read = read_seed},
    {"logit_bias", ANY_ENDPOINT, .read = read_biases},
    {"logprobs", ENDPOINT_CHAT, read_flag, INTO(job.sampling.logprobs, 0, 0)},
    {"top_logprobs", ENDPOINT_CHAT, read_count, INTO(job.sampling.top_logprobs, 0, SLUICE_MAX_TOP_LOGPROBS)},
    {"logprobs", ENDPOINT_TEXT, read_text_logprobs,
     INTO(job.sampling.top_logprobs, 0, SLUICE_MAX_TOP_LOGPROBS)},

    {"tools", ENDPOINT_CHAT, .read = read_tools},
    {"tool_choice", ENDPOINT_CHAT, .read = read_tool_choice},
    {"parallel_tool_calls", ENDPOINT_CHAT, .read = read_parallel_calls},
    {"reasoning_effort", ENDPOINT_CHAT, .read = read_effort},
    {"chat_template_kwargs", ENDPOINT_CHAT, .read = read_variables},

    {"best_of", ANY_ENDPOINT, read_only, .only = "1"},
    {"echo", ANY_ENDPOINT, read_only, .only = "false"},
    {"suffix", ENDPOINT_TEXT, read_only, .only = "\"\""},
    {"response_format", ANY_ENDPOINT, read_only, .only = "{\"type\": \"text\"}"},
    {"modalities", ENDPOINT_CHAT, read_only, .only = "[\"text\"]"},
    {"verbosity", ENDPOINT_CHAT, read_only, .only = "\"medium\""},
    {"typical_p", ANY_ENDPOINT, read_only, .only = "1"},
    {"top_a", ANY_ENDPOINT, read_only, .only = "0"},
    {"mirostat", ANY_ENDPOINT, read_only, .only = "0"},

    {"model", ANY_ENDPOINT, .read = NULL},
    {"user", ANY_ENDPOINT, .read = NULL},
    {"metadata", ANY_ENDPOINT, .read = NULL},
    {"service_tier", ANY_ENDPOINT, .read = NULL},
    {"safety_identifier", ANY_ENDPOINT, .read = NULL},
    {"prompt_cache_key", ANY_ENDPOINT, .read = NULL},
    {"prompt_cache_retention", ANY_ENDPOINT, .read = NULL},
    {"store", ANY_ENDPOINT, .read = NULL},
    {"prediction", ANY_ENDPOINT, .read = NULL},
    {"keep_alive", ANY_ENDPOINT, .read = NULL},
    {"id_slot", ANY_ENDPOINT, .read = NULL},
    {"cache_prompt", ANY_ENDPOINT, .read = NULL},
};

static bool read_parameter(reader *in, const char *name, json_t *value) {
    for (const parameter *row = parameters; row < parameters + COUNT_OF(parameters); row++)
        if ((row->endpoints & in->request->kind) && !strcmp(row->name, name))
            return !row->read || row->read(in, row, value);
    return fail(in->error, SLUICE_E_UNSUPPORTED, "this server does not support '%.60s'; leave it out", name);
}

static bool blame(api_error *error, const char *name) {
    snprintf(error->param, sizeof error->param, "%s", name);
    return false;
}

static bool read_body(reader *in, api_error *error) {
    if (!json_is_object(in->body))
        return fail(in->error, SLUICE_E_ARGUMENT, "the request must be a JSON object");
    const char *defaults = template_variables(&in->owner->flags->template);
    in->variables = json_from(defaults ? defaults : "{}");
    if (!in->variables)
        return fail_memory(in->error);
    const char *name;
    json_t *value;
    json_object_foreach(in->body, name, value) {
        if (!json_is_null(value) && !read_parameter(in, name, value))
            return blame(error, name);
    }
    const char *required = in->request->kind == ENDPOINT_CHAT ? "messages" : "prompt";
    if (!json_require(in->body, required, in->error))
        return blame(error, required);
    return write_part(in, &in->request->variables, in->variables);
}

static bool settle_sampling(const server *owner, sluice_sampling *sampling, api_error *error) {
    if (sampling->top_logprobs && !sampling->logprobs) {
        error_set(&error->cause, SLUICE_E_ARGUMENT, "'top_logprobs' needs \"logprobs\": true");
        return blame(error, "top_logprobs");
    }
    return sluice_sampling_check(sampling, owner->info->vocabulary, &error->cause);
}

static bool settle_prompt(const server *owner, completion_request *request, allowance *memory,
                          api_error *error) {
    token_list *prompt = request->job.prompts;
    sluice_chat chat = request_chat(request);
    if (chat.messages && (!encode_chat(owner, request, memory, &error->cause) ||
                          !allowance_take(memory, prompt->count * sizeof *prompt->ids, &error->cause)))
        return blame(error, "messages");
    if (prompt->count == 0)
        error_set(&error->cause, SLUICE_E_ARGUMENT, "the prompt is empty");
    else if (prompt->count >= owner->info->context)
        error_set(&error->cause, SLUICE_E_CONTEXT,
                  "the prompt has %zu tokens, which leaves no room in a context of %u; " MAKE_ROOM,
                  prompt->count, (unsigned)owner->info->context);
    else
        return true;
    return blame(error, chat.messages ? "messages" : "prompt");
}

/* An empty object takes about 200 bytes once parsed, so --max-body alone would not bound memory. */
static bool check_value_count(const server *owner, const char *body, size_t size, api_error *error) {
    uint64_t limit = owner->flags->max_body / BODY_BYTES_PER_VALUE + owner->info->context;
    return json_take_census(body, size).values - 1 <= limit ||
           refuse(error, 413, "request_too_large",
                  "the request has more than %.0f JSON values; start the server with a larger --max-body",
                  (double)limit);
}

bool request_parse(const server *owner, endpoint kind, const char *body, size_t size, allowance *memory,
                   completion_request *request, api_error *error) {
    *request = (completion_request){
        .kind = kind,
        .job = {.choices = 1,
                .max_tokens = kind == ENDPOINT_TEXT ? DEFAULT_TEXT_TOKENS : 0,
                .sampling = sampling_flags_over(&owner->flags->sampling,
                                                &sluice_text_describe(owner->text)->sampling)},
    };
    if (!check_value_count(owner, body, size, error))
        return false;
    if (!(request->job.prompts = calloc(1, sizeof *request->job.prompts)))
        return fail_memory(&error->cause);
    request->job.prompt_count = 1;
    reader in = {.owner = owner, .request = request, .memory = memory, .error = &error->cause};
    uint64_t left = allowance_left(memory);
    in.body = json_parse_within(body, size, "the request", JSON_PARSE_ALLOW_NUL, memory, in.error);
    in.tree_bytes = left - allowance_left(memory);
    bool ok = in.body && read_body(&in, error);
    /* OpenAI's top_p of 0 keeps the best token alone, where the sampler's keeps all. */
    if (json_member(in.body, "top_p") && request->job.sampling.top_p == 0)
        request->job.sampling.top_k = 1;
    json_decref(in.variables);
    json_decref(in.body);
    allowance_give(memory, in.tree_bytes);
    if (ok && settle_sampling(owner, &request->job.sampling, error) &&
        settle_prompt(owner, request, memory, error))
        return true;
    if (error->cause.status != SLUICE_E_MEMORY)
        error->status = 400;
    return false;
}

sluice_chat request_chat(const completion_request *request) {
    return (sluice_chat){request->messages.data, request->tools.data, request->variables.data};
}

bool request_blame_length(const server *owner, const completion_request *request, api_error *error) {
    if (check_prompt_bytes(owner, request->text_bytes, &error->cause))
        return false;
    error->status = 400;
    return !blame(error, request->kind == ENDPOINT_CHAT ? "messages" : "prompt");
}

void request_drop_chat(completion_request *request, allowance *memory) {
    allowance_give(memory, request->messages.size + request->tools.size + request->variables.size);
    buffer_free(&request->messages);
    buffer_free(&request->tools);
    buffer_free(&request->variables);
}

void request_free(completion_request *request) {
    request_drop_chat(request, NULL);
    job_request_free(&request->job);
}
