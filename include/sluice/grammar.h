/* Constrained decoding: a grammar says which texts a reply may be, and generation samples only the tokens
 * that keep to it. docs/structured.md lists what is enforced, and the limits.
 *
 * A grammar never changes once it is made. Any number of generations and threads may share one. */
#ifndef SLUICE_GRAMMAR_H
#define SLUICE_GRAMMAR_H

#include "sluice/text.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sluice_grammar sluice_grammar;

enum {
    SLUICE_SCHEMA_LENIENT = 1, /* leave out a keyword that cannot be enforced, with a note to the monitor */
};

/* The JSON documents that are valid under a JSON Schema; {"type": "object"} gives any object. `text` must
 * have a tokenizer and outlive the grammar, and its memory limit bounds this call.
 *
 * A keyword that cannot be enforced is SLUICE_E_UNSUPPORTED, a malformed schema or one that nothing satisfies
 * SLUICE_E_FORMAT, and one that is too large SLUICE_E_LIMIT. The message names the keyword and its path. */
SLUICE_API sluice_grammar *sluice_grammar_from_schema(const sluice_text *text, const char *schema,
                                                      size_t size, unsigned flags,
                                                      const sluice_monitor *monitor, sluice_error *error);
/* After the last generation that uses it has ended. NULL is ignored. */
SLUICE_API void sluice_grammar_free(sluice_grammar *grammar);

/* What the grammar holds, and the most that it adds to each generation. A model's budget foresees neither:
 * count them in sluice_options.reserved. Both are 0 for NULL. */
SLUICE_API uint64_t sluice_grammar_bytes(const sluice_grammar *grammar);
SLUICE_API uint64_t sluice_grammar_generation_bytes(const sluice_grammar *grammar);

/* Constrains the reply from its next token on; call it before the first step to constrain all of it. The
 * grammar must be of the generation's sluice_text. NULL removes the one before.
 *
 * A stop id is allowed only where the grammar may end, and then ends the reply even under ignore_stop_ids. A
 * mask hook can forbid more. Text that the grammar forces becomes a draft, unless the model's drafts are off.
 */
SLUICE_API bool sluice_generation_set_grammar(sluice_generation *generation, const sluice_grammar *grammar,
                                              sluice_error *error);

#ifdef __cplusplus
}
#endif

#endif
