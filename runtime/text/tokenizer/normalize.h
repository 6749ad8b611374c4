/* Rewriting text before it is split. Each call appends to `out`, and carries the marks along. */
#ifndef RUNTIME_TEXT_TOKENIZER_NORMALIZE_H
#define RUNTIME_TEXT_TOKENIZER_NORMALIZE_H

#include "runtime/text/marked.h"

typedef enum { FORM_NFC, FORM_NFD, FORM_NFKC, FORM_NFKD } unicode_form;

void normalize_unicode(marked_text text, unicode_form form, marked_buffer *out);
/* The most memory that it takes, with its output. */
uint64_t normalize_unicode_bytes(marked_text text, unicode_form form);
/* `from` is not empty. */
void normalize_replace(marked_text text, const char *from, const char *to, marked_buffer *out);

#endif
