/* Reading memory at its full rate from one core. */
#ifndef BASE_PREFETCH_H
#define BASE_PREFETCH_H

#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

/* Fetches what lies some way beyond a range, four pages side by side. A core's own prefetcher follows each
 * page on its own, so that keeps more lines in flight than one run of addresses can. Consecutive ranges fetch
 * every line once. It never faults. Unless it is inlined, gcc drops the call as having no effect. */
static inline __attribute__((always_inline)) void prefetch_pages(const uint8_t *from, size_t bytes) {
    enum {
        PAGE = 4096,
        PAGES = 4,
        WINDOW = PAGES * PAGE,
        STEP = PAGES * CACHE_LINE,
        LEAD = WINDOW - PAGE / 2
    };
    const uint8_t *end = from + LEAD + bytes;
    for (const uint8_t *at = from + LEAD + -(uintptr_t)from % STEP; at < end; at += STEP) {
        size_t inside = (uintptr_t)at % WINDOW;
#pragma GCC unroll 4
        for (size_t page = 0; page < PAGES; page++)
            __builtin_prefetch(at - inside + page * PAGE + inside / PAGES);
    }
}

#endif
