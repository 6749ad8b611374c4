/* Reading a block of tool calls as it is written. block.c follows the syntax, and tags.c reads arguments that
 * are written as tags. Nothing is read twice, apart from a cursor's look ahead. */
#ifndef RUNTIME_TEXT_REPLY_BLOCK_H
#define RUNTIME_TEXT_REPLY_BLOCK_H

#include "runtime/text/reply/calls.h"
#include "runtime/text/reply/json_extent.h"
#include "runtime/text/reply/markup.h"
#include "runtime/text/reply/syntax.h"

typedef enum { BLOCK_GOES_ON, BLOCK_WAITS, BLOCK_ENDED, BLOCK_MALFORMED } block_status;

typedef enum {
    AT_HEAD,
    AT_ARGUMENTS, /* within their JSON */
    AT_OBJECT,    /* within the JSON of a whole call, outside any arguments that are streamed */
    AT_TAG,       /* before an argument's tag, or the end of them all */
    AT_VALUE,     /* within a tag's value */
    AT_TAIL,
    AT_NEXT, /* after a call */
} block_place;

/* Positions are in the reply's text. */
typedef struct {
    size_t key_start, key_end, start;
    size_t written; /* up to here it is among the call's arguments */
    enum { VALUE_UNDECIDED, VALUE_STRING, VALUE_JSON } form;
    unsigned types;
    size_t nesting; /* calls that it quotes, and which have not ended */
} tag_value;

/* Starts from the members up to `in_reasoning`, with `rest` and `at` at and after its opening marker. */
typedef struct {
    const call_syntax *syntax;
    const json_t *tools; /* by name */
    call_list *calls;
    size_t rest; /* where the text begins that no delivered call accounts for */
    size_t at;
    bool is_bare; /* the opening marker was left out */
    bool in_reasoning;

    block_place place;
    bool in_list;
    bool has_begun;   /* the call is among `calls` */
    bool is_presumed; /* under a name that the model has yet to write */
    const call_form *form;
    const json_t *parameters;
    size_t call_start, arguments_start;
    json_extent extent;
    json_t *keys; /* that the call has had as tags */
    tag_value value;
} call_block;

/* For a call whose head the caller has read. Its arguments come next. */
void block_begin_call(call_block *self, marked_text name);
/* Reads as far as it can, and never gives BLOCK_GOES_ON. Once the block is over, the text from `rest` to `at`
 * is what was malformed of it. */
block_status block_read(call_block *self, written_text written);
void block_free(call_block *self);

/* ---- Between block.c and tags.c ---- */

/* Steps over a call's tail, or sees what shows that it was left out. */
bool block_take_tail(const call_block *self, markup_cursor *cursor);
block_status tags_read_tag(call_block *self, written_text written);
block_status tags_read_value(call_block *self, written_text written);

#endif
