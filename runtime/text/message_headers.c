/* How a chat template opens each kind of message, learned by rendering small conversations with it. */
#include <stdlib.h>
#include <string.h>

#include "runtime/session/boundaries.h"
#include "runtime/text/text.h"

#define SAYS(role, text) "{\"role\":\"" role "\",\"content\":\"" text "\"}"
#define QUESTION SAYS("user", "a")
#define CALL                                                                                                 \
    "{\"role\":\"assistant\",\"content\":\"\",\"tool_calls\":[{\"id\":\"call00001\",\"type\":\"function\","  \
    "\"function\":{\"name\":\"f\",\"arguments\":\"{}\"}}]}"
#define RESULT(text) "{\"role\":\"tool\",\"tool_call_id\":\"call00001\",\"content\":\"" text "\"}"
#define NO_PROMPT "{\"add_generation_prompt\":false}"

/* A conversation, and two ways for it to go on, which have only the header in common. */
typedef struct {
    sluice_chat before, one, other;
} probe;

static const probe USER = {{"[" QUESTION "]", .variables = NO_PROMPT},
                           {"[" QUESTION "," SAYS("user", "x") "]", .variables = NO_PROMPT},
                           {"[" QUESTION "," SAYS("user", "7") "]", .variables = NO_PROMPT}};
static const probe ASSISTANT = {{"[" QUESTION "]", .variables = NO_PROMPT},
                                {.messages = "[" QUESTION "]"},
                                {.messages = "[" QUESTION "," SAYS("assistant", "x") "," QUESTION "]"}};
static const probe TOOL = {{"[" QUESTION "," CALL "]", .variables = NO_PROMPT},
                           {"[" QUESTION "," CALL "," RESULT("x") "]", .variables = NO_PROMPT},
                           {"[" QUESTION "," CALL "," RESULT("7") "]", .variables = NO_PROMPT}};

/* Empty for a conversation that the template refuses. */
static id_list encode(const sluice_text *text, const sluice_chat *chat) {
    id_list list = {0};
    sluice_error refusal;
    return sluice_chat_encode(text, chat, &list.ids, &list.count, &refusal) ? list : (id_list){0};
}

static size_t common_prefix(id_list a, id_list b) {
    size_t length = 0;
    while (length < a.count && length < b.count && a.ids[length] == b.ids[length])
        length++;
    return length;
}

static message_header find_header(const sluice_text *text, const probe *chats) {
    id_list before = encode(text, &chats->before), one = encode(text, &chats->one),
            other = encode(text, &chats->other);
    size_t start = common_prefix(before, one), end = before.count ? common_prefix(one, other) : 0;
    message_header header = {.count = (uint32_t)min_u64(saturating_sub(end, start), MAX_HEADER_TOKENS)};
    if (header.count)
        memcpy(header.ids, one.ids + start, header.count * sizeof *header.ids);
    free(before.ids);
    free(one.ids);
    free(other.ids);
    return header;
}

void sluice_model_learn_messages(sluice_model *model, const sluice_text *text) {
    message_headers headers = {find_header(text, &USER), find_header(text, &ASSISTANT),
                               find_header(text, &TOOL)};
    boundaries_set_headers(model, &headers);
}
