/* Two conventions that grammars and the vocabulary's trie share. */
#ifndef RUNTIME_TEXT_GRAMMAR_PLAIN_H
#define RUNTIME_TEXT_GRAMMAR_PLAIN_H

#include "base/checked.h"

/* A grammar sees an added token as this byte, which UTF-8 never uses, and then its text. */
enum { ADDED_TOKEN_BYTE = 0xFF };

/* Nearly all tokens are made of plain characters, which neither end a string or a line nor begin a marker.
 * Where a grammar allows any n of them, all such tokens up to that length are allowed without a look. */
static inline bool has_plain(uint32_t low, uint32_t high) {
    static const uint32_t ranges[][2] = {{' ', '"' - 1},     {'"' + 1, '<' - 1}, {'<' + 1, '\\' - 1},
                                         {'\\' + 1, 0x2027}, {0x202A, 0xD7FF},   {0xE000, 0x10FFFF}};
    for (unsigned i = 0; i < COUNT_OF(ranges); i++)
        if (low <= ranges[i][1] && high >= ranges[i][0])
            return true;
    return false;
}

#endif
