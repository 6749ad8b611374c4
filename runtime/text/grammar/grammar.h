/* What is behind a sluice_grammar. */
#ifndef RUNTIME_TEXT_GRAMMAR_GRAMMAR_H
#define RUNTIME_TEXT_GRAMMAR_GRAMMAR_H

#include "runtime/text/grammar/term.h"
#include "runtime/text/grammar/trie.h"
#include "sluice/grammar.h"

struct sluice_grammar {
    const sluice_text *text;
    quota quota; /* counts what the terms hold */
    term_pool terms;
    term whole;
    const token_trie *trie;
    token_trie *own_trie; /* the same, if the text could not keep it; otherwise NULL */
};

#endif
