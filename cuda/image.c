#include "cuda/image.h"

#include "base/checked.h"

/* mk/cuda.mk defines these. The defaults are for the tests' stand-in driver. */
#ifdef IMAGE_FILE
#define CONTENTS ".incbin \"" IMAGE_FILE "\"\n"
#else
#define CONTENTS ""
#endif
#ifndef IMAGE_TOOLKIT
#define IMAGE_TOOLKIT 13
#define IMAGE_ARCHITECTURES 75, 80, 90, 120
#endif

__asm__(".section .rodata\n"
        ".balign 64\n"
        ".globl embedded_fatbin\n"
        "embedded_fatbin:\n" CONTENTS ".quad 0\n"
        ".text\n");
extern const char embedded_fatbin[];

const void *image_bytes(void) {
    return embedded_fatbin;
}

int image_toolkit(void) {
    return IMAGE_TOOLKIT;
}

/* Machine code for sm_XY also runs on sm_XZ, for any Z above Y. The last architecture also comes as PTX,
 * which the driver compiles for any later GPU. */
bool image_runs_on(uint32_t capability) {
    static const uint32_t built[] = {IMAGE_ARCHITECTURES};
    for (unsigned i = 0; i < COUNT_OF(built); i++)
        if (built[i] <= capability && built[i] / 10 == capability / 10)
            return true;
    return built[COUNT_OF(built) - 1] <= capability;
}
