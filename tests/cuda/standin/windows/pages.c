/* Plain memory: under Wine only the loading of the driver is tested. */
#include <string.h>

#include "tests/cuda/standin/standin.h"

void *pages_map(int device, size_t bytes) {
    (void)device;
    void *start = os_pages_allocate(bytes, false);
    return start ? memset(start, 0xff, bytes) : NULL;
}

void pages_unmap(void *start, size_t bytes) {
    os_pages_free(start, bytes);
}

void pages_grant(unsigned devices) {
    (void)devices;
}

bool pages_are_read_only(const void *start) {
    (void)start;
    return false;
}
