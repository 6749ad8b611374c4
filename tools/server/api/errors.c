/* A failure in the words of OpenAI's APIs, and of Anthropic's. */
#include <string.h>

#include "base/json.h"
#include "tools/server/api/dialect.h"

unsigned api_error_status(const api_error *error) {
    if (error->status)
        return error->status;
    sluice_status cause = error->cause.status;
    if (cause == SLUICE_E_ARGUMENT || cause == SLUICE_E_CONTEXT)
        return 400;
    return cause == SLUICE_E_CANCELLED || cause == SLUICE_E_MEMORY ? 503 : 500;
}

static json_t *text_or_null(const char *text) {
    return text[0] ? json_repaired_string(text, strlen(text)) : json_null();
}

json_t *openai_error(const api_error *error) {
    unsigned status = api_error_status(error);
    const char *type = status == 429 ? "rate_limit_error" : "invalid_request_error", *code = error->code;
    if (error->cause.status == SLUICE_E_CONTEXT)
        code = "context_length_exceeded";
    else if (error->cause.status == SLUICE_E_UNSUPPORTED && error->param[0])
        code = "unsupported_parameter";
    // clang-format off
    return json_pack("{s:{s:o, s:s, s:o, s:s?}}", "error",
                     "message", text_or_null(error->cause.message),
                     "type", status >= 500 ? "server_error" : type,
                     "param", text_or_null(error->param),
                     "code", code);
    // clang-format on
}

static const char *anthropic_type(unsigned status) {
    static const struct {
        unsigned status;
        const char *type;
    } types[] = {{401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
                 {413, "request_too_large"},    {429, "rate_limit_error"}, {500, "api_error"},
                 {503, "overloaded_error"}};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].status == status)
            return types[i].type;
    return "invalid_request_error";
}

/* It has no member for the key at fault, so the message names that. Told that threads are not supported, the
 * SDK sends whole conversations instead. */
json_t *anthropic_error(const api_error *error) {
    sluice_error cause = error->cause;
    if (cause.status != SLUICE_E_CONTEXT && !strstr(cause.message, error->param))
        error_prefix(&cause, "%s", error->param);
    bool is_thread = !strcmp(error->param, "thread");
    // clang-format off
    return json_pack("{s:s, s:{s:s, s:o, s:o*}}", "type", "error", "error",
        "type", anthropic_type(api_error_status(error)),
        "message", text_or_null(cause.message),
        "details", is_thread ? json_pack("{s:s}", "error_code", "thread_unsupported_request") : NULL);
    // clang-format on
}
