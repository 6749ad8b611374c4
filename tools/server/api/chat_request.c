/* The bodies of /v1/chat/completions and /v1/completions. */
#include "tools/server/api/answer.h"
#include "tools/server/api/reader.h"

enum { DEFAULT_TEXT_TOKENS = 16 };
/* A choice keeps its echo, which it writes from a tree; escaping can make it six times as long. */
enum { BYTES_PER_ECHO_BYTE = 10 };

static bool read_stream_options(request_reader *in, const parameter *row, json_t *value) {
    (void)row;
    return json_is_object(value)
               ? json_get_bool(value, "include_usage", &in->request->include_usage, in->error)
               : must_be(in, "an object");
}

static const parameter choice_parameters[] = {
    {"n", read_count, INTO(job.choices), FROM_TO(1, MAX_CHOICES)},
    {"stream_options", .read = read_stream_options},
    {"response_format", .read = read_format},
    {0},
};

/* ---- Chats ---- */

static bool settle_chat(request_reader *in) {
    const sluice_sampling *sampling = &in->request->job.sampling;
    in->key = "top_logprobs";
    return !sampling->top_logprobs || sampling->logprobs ||
           fail(in->error, SLUICE_E_ARGUMENT, "'top_logprobs' needs \"logprobs\": true");
}

static const parameter chat_parameters[] = {
    {"messages", .read = read_messages},
    {"tools", .read = read_chat_tools},
    {"tool_choice", .read = read_tool_choice},
    {"parallel_tool_calls", .read = read_parallel_calls},
    {"logprobs", read_flag, INTO(job.sampling.logprobs)},
    {"top_logprobs", read_count, INTO(job.sampling.top_logprobs), FROM_TO(0, SLUICE_MAX_TOP_LOGPROBS)},
    {"verbosity", .read = read_unheeded},
    {"modalities", read_only, .text = "[\"text\"]"},
    {"echo", read_refused, .text = "only /v1/completions does"},
    {"functions", read_refused, .text = "give them as 'tools'"},
    {"system", read_refused, .text = "make it the first of 'messages', with the role \"system\""},
    {"audio", .read = read_refused},
    {"web_search_options", .read = read_refused},
    {0},
};

const dialect chat_dialect = {
    .input = "messages",
    .parameters = {chat_parameters, choice_parameters, template_parameters, common_parameters},
    .settle = settle_chat,
    .writer = &chat_writer,
};

/* ---- Plain text ---- */

static bool read_text_logprobs(request_reader *in, const parameter *row, json_t *value) {
    in->request->job.sampling.logprobs = !json_is_false(value);
    return json_is_false(value) || read_count(in, row, value);
}

static bool add_echo(request_reader *in, json_t *given, const token_list *prompt) {
    completion_request *request = in->request;
    json_t *text = json_is_string(given) ? json_incref(given) : reader_decode(in, prompt);
    if (!text)
        return false;
    uint64_t bytes = json_tree_bytes(text) * (1 + BYTES_PER_ECHO_BYTE * request->job.choices);
    request->echoes = json_with_item(request->echoes ? request->echoes : json_array(), text);
    return request->echoes ? allowance_take(in->memory, bytes, in->error) : fail_memory(in->error);
}

static bool read_prompt(request_reader *in, json_t *given, token_list *prompt) {
    if (!json_is_string(given) && !json_is_array(given))
        return must_be(in, "a string, an array of token ids, or an array of either");
    return (json_is_string(given) ? reader_encode(in, given, SLUICE_ENCODE_START, prompt)
                                  : reader_copy_ids(in, given, prompt)) &&
           (!in->request->echo || add_echo(in, given, prompt));
}

static bool prepare_text(request_reader *in) {
    in->request->job.max_tokens = DEFAULT_TEXT_TOKENS;
    return true;
}

static bool settle_text(request_reader *in) {
    job_request *job = &in->request->job;
    json_t *given = json_member(in->body, "prompt");
    bool is_list = json_array_size(given) && !json_is_number(json_array_get(given, 0));
    size_t count = is_list ? json_array_size(given) : 1;
    if (count > MAX_CHOICES / job->choices)
        return fail(in->error, SLUICE_E_ARGUMENT,
                    "%zu prompts with %u choices each are more than the limit of %d; send smaller batches",
                    count, (unsigned)job->choices, MAX_CHOICES);
    if (!reader_make_prompts(in, count))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!read_prompt(in, is_list ? json_array_get(given, i) : given, &job->prompts[i]))
            return false;
    job->choices *= job->prompt_count;
    job->scores_prompt = in->request->echo && job->sampling.logprobs;
    return true;
}

static const parameter text_parameters[] = {
    {.name = "prompt"},
    {"max_tokens", read_limit, .min = 0},
    {"echo", read_flag, INTO(echo)},
    {"logprobs", read_text_logprobs, INTO(job.sampling.top_logprobs), FROM_TO(0, SLUICE_MAX_TOP_LOGPROBS)},
    {"suffix", read_refused, .text = "put the model's own tokens for filling in into 'prompt'"},
    {"tools", read_refused, .text = "use /v1/chat/completions"},
    {0},
};

const dialect text_dialect = {
    .input = "prompt",
    .parameters = {text_parameters, choice_parameters, common_parameters},
    .prepare = prepare_text,
    .settle = settle_text,
    .writer = &text_writer,
};
