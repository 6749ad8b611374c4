/* What term.c needs of pool.c. */
#ifndef RUNTIME_TEXT_GRAMMAR_POOL_H
#define RUNTIME_TEXT_GRAMMAR_POOL_H

#include "runtime/text/grammar/term.h"

/* The number of this node, which is added if it is new. `list` has its `b` items, or is NULL. */
term term_pool_intern(term_pool *pool, term_node node, const uint32_t *list);

#endif
