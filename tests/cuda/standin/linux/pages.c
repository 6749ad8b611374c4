/* Memory with a guard page behind it, and with a protection key for each device where the processor has them.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/checked.h"
#include "tests/cuda/standin/standin.h"

enum { ALIGNMENT = 256, NO_KEY = -1 };

static int keys[MAX_DEVICES];

__attribute__((constructor)) static void make_keys(void) {
    for (int i = 0; i < MAX_DEVICES; i++)
        keys[i] = pkey_alloc(0, PKEY_DISABLE_ACCESS);
}

void pages_grant(unsigned devices) {
    for (int i = 0; i < MAX_DEVICES; i++)
        if (keys[i] != NO_KEY)
            pkey_set(keys[i], devices >> i & 1 ? 0 : PKEY_DISABLE_ACCESS);
}

void *pages_map(int device, size_t bytes) {
    size_t page = os_page_size(), usable = round_up(bytes, page);
    char *base = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return NULL;
    memset(base, 0xff, usable);
    require(mprotect(base + usable, page, PROT_NONE) == 0, "cannot make a guard page");
    if (device != HOST_PAGES && keys[device] != NO_KEY)
        require(pkey_mprotect(base, usable, PROT_READ | PROT_WRITE, keys[device]) == 0, "cannot set a key");
    return base + usable - round_up(bytes, ALIGNMENT);
}

void pages_unmap(void *start, size_t bytes) {
    size_t page = os_page_size();
    munmap((char *)start - address_of(start) % page, round_up(bytes, page) + page);
}

bool pages_are_read_only(const void *start) {
    FILE *maps = fopen("/proc/self/maps", "re");
    require(maps, "cannot read /proc/self/maps");
    char *line = NULL;
    size_t capacity = 0;
    bool read_only = false;
    while (getline(&line, &capacity, maps) > 0) {
        char *rest;
        cu_address first = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);
        if (first <= address_of(start) && address_of(start) < end)
            read_only = rest[2] != 'w';
    }
    free(line);
    fclose(maps);
    return read_only;
}
