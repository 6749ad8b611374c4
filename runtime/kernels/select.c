/* Finds out what the processor can do, and builds the kernel table for it. */
#include "base/checked.h"
#include "base/error.h"
#include "runtime/kernels/tables.h"

#include <stdio.h>
#include <string.h>

/* A table needs a set of features, and builds on every earlier table that needs a subset of them. */
typedef struct {
    const char *name;
    unsigned needs;
    void (*fill)(cpu_kernels *kernels);
} table;

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4 };

static const table tables[] = {
    {"plain", 0, fill_plain},
    {"avx2", AVX2, fill_avx2},
    {"avx-vnni", AVX2 | AVX_VNNI, fill_avx_vnni},
    {"avx512", AVX2 | AVX512, fill_avx512},
};

typedef struct {
    unsigned eax, ebx, ecx, edx;
} cpuid_leaf;

static cpuid_leaf cpuid(unsigned leaf, unsigned subleaf) {
    cpuid_leaf found = {0};
    __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
    return found;
}

static bool has_all(uint64_t bits, uint64_t wanted) {
    return (bits & wanted) == wanted;
}

/* Wide registers count only if the system saves them when it switches threads. */
__attribute__((target("xsave"))) static unsigned processor_features(void) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return 0;
    uint64_t saved = _xgetbv(0);
    cpuid_leaf extended = cpuid(7, 0);
    unsigned features = 0;
    if (has_all(saved, SAVES_YMM) && has_all(extended.ebx, bit_AVX2))
        features |= AVX2;
    if (has_all(cpuid(7, 1).eax, bit_AVXVNNI))
        features |= AVX_VNNI;
    if (has_all(saved, SAVES_ZMM) && has_all(extended.ecx, bit_AVX512VNNI) &&
        has_all(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
        features |= AVX512;
    return features;
}

static bool is_intel(void) {
    return cpuid(0, 0).ebx == signature_INTEL_ebx;
}

#elif defined(__aarch64__)

enum { NEON = 1, DOTPROD = 2, I8MM = 4 };

static const table tables[] = {
    {"plain", 0, fill_plain},
    {"neon", NEON, fill_neon},
    {"dotprod", NEON | DOTPROD, fill_neon_dotprod},
    {"i8mm", NEON | DOTPROD | I8MM, fill_neon_i8mm},
};

/* On ELF systems the kernel emulates reads of these ID registers, and reports what all cores share. Elsewhere
 * a read would fault, so the compiler's baseline is used. */
static unsigned processor_features(void) {
#if defined(__ELF__)
    uint64_t first, second;
    __asm__("mrs %0, ID_AA64ISAR0_EL1" : "=r"(first));
    __asm__("mrs %0, ID_AA64ISAR1_EL1" : "=r"(second));
    return NEON | (first >> 44 & 15 ? DOTPROD : 0) | (second >> 52 & 15 ? I8MM : 0);
#elif defined(__ARM_FEATURE_DOTPROD)
    return NEON | DOTPROD;
#else
    return NEON;
#endif
}

#else

static const table tables[] = {{"plain", 0, fill_plain}};

static unsigned processor_features(void) {
    return 0;
}

#endif

#ifndef __x86_64__
static bool is_intel(void) {
    return false;
}
#endif

static bool covers(unsigned features, const table *entry) {
    return (entry->needs & ~features) == 0;
}

const char *cpu_kernels_available(size_t index) {
    unsigned features = processor_features();
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        if (covers(features, &tables[i]) && index-- == 0)
            return tables[i].name;
    return NULL;
}

static bool refuse(const char *name, sluice_error *error) {
    char choices[128] = "auto";
    const char *choice;
    for (size_t i = 0; (choice = cpu_kernels_available(i)); i++) {
        size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, ", %s", choice);
    }
    return fail(error, SLUICE_E_ARGUMENT, "this processor has no kernels named \"%s\"; choose one of %s",
                name, choices);
}

bool cpu_kernels_select(const char *name, cpu_kernels *kernels, sluice_error *error) {
    bool automatic = !name || strcmp(name, "auto") == 0;
    unsigned features = processor_features();
    const table *chosen = NULL;
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        if (covers(features, &tables[i]) && (automatic || strcmp(name, tables[i].name) == 0))
            chosen = &tables[i];
    if (!chosen)
        return refuse(name, error);
    fill_plain(kernels);
    kernels->is_intel = is_intel();
    for (const table *base = tables + 1; base <= chosen; base++)
        if (covers(chosen->needs, base))
            base->fill(kernels);
    kernels->name = chosen->name;
    return true;
}
