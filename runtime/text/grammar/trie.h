/* The vocabulary as a trie of bytes, in which a mask is one walk. It never changes once it is built. */
#ifndef RUNTIME_TEXT_GRAMMAR_TRIE_H
#define RUNTIME_TEXT_GRAMMAR_TRIE_H

#include "base/allowance.h"
#include "sluice/text.h"

enum { MAX_TRIE_DEPTH = 1024 }; /* a token of more bytes is never allowed */

/* The ways in which a grammar may read a token. An added token that is not special has the first two. */
enum { READ_AS_TEXT = 1, READ_AS_ADDED = 2, READ_AS_STOP = 4 };

enum { TRIE_NODE_BITS = 21, TRIE_TOKEN_BITS = 20, NOT_PLAIN = 31 };

/* Nodes are in the order of a walk, so a subtree follows its root. */
typedef struct {
    uint64_t byte : 8, depth : 10;
    uint64_t longest : 5;             /* the most characters of a token in the subtree, or NOT_PLAIN */
    uint64_t token : TRIE_TOKEN_BITS; /* the vocabulary's size if none ends here */
    uint64_t end : TRIE_NODE_BITS;    /* of its subtree */
} trie_node;

typedef struct token_trie {
    uint32_t vocabulary, node_count;
    size_t words; /* of a mask, with room for the bit of no token */
    trie_node *nodes;
    uint32_t *plain_masks; /* [MAX_PLAIN_RUN + 1, words]: the tokens of up to so many plain characters */
    uint8_t *readings;     /* [vocabulary] */
    uint64_t bytes;
} token_trie;

/* Builds it at the first call. The text keeps it if a model's budget has room for that beside the tokenizer.
 * Otherwise each caller gets its own, which is also put in `*owned`, to free. */
const token_trie *trie_of_text(const sluice_text *text, token_trie **owned, allowance *memory,
                               sluice_error *error);
void trie_free(token_trie *trie);

#endif
