/* How byte-level tokenizers cut text into words. GGUF keeps only a name for that, in tokenizer.ggml.pre. */
#ifndef CONVERT_SOURCE_GGUF_SPLITS_H
#define CONVERT_SOURCE_GGUF_SPLITS_H

#include "base/error.h"

enum { MAX_SPLIT_PATTERNS = 3, MAX_SPLIT_NAMES = 4 };

typedef struct {
    const char *names[MAX_SPLIT_NAMES];
    const char *patterns[MAX_SPLIT_PATTERNS]; /* applied one after another */
    bool nfc;                                 /* the text is normalized first */
    bool ignore_merges;                       /* a word that is a token is not merged up to */
    bool adds_start;                          /* unless the file says otherwise */
} split_rule;

/* The error lists the names that are known. */
const split_rule *split_rule_named(const char *name, sluice_error *error);

#endif
