#include "sluice/devices.h"

#include <string.h>

#include "base/checked.h"
#include "runtime/backend/loader.h"
#include "runtime/kernels/kernels.h"

static void add_word(char *list, size_t capacity, const char *word) {
    size_t used = strlen(list);
    snprintf(list + used, capacity - used, "%s%s", used ? " " : "", word);
}

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX, REGISTERS };

static void cpuid(unsigned leaf, unsigned subleaf, unsigned found[REGISTERS]) {
    memset(found, 0, REGISTERS * sizeof *found);
    __get_cpuid_count(leaf, subleaf, &found[EAX], &found[EBX], &found[ECX], &found[EDX]);
}

static void describe_processor(sluice_host *host) {
    static const struct {
        const char *name;
        unsigned leaf, subleaf, where, bit;
    } features[] = {
        {"avx", 1, 0, ECX, bit_AVX},           {"fma", 1, 0, ECX, bit_FMA},
        {"f16c", 1, 0, ECX, bit_F16C},         {"avx2", 7, 0, EBX, bit_AVX2},
        {"avx-vnni", 7, 1, EAX, bit_AVXVNNI},  {"avx512f", 7, 0, EBX, bit_AVX512F},
        {"avx512dq", 7, 0, EBX, bit_AVX512DQ}, {"avx512bw", 7, 0, EBX, bit_AVX512BW},
        {"avx512vl", 7, 0, EBX, bit_AVX512VL}, {"avx512-vnni", 7, 0, ECX, bit_AVX512VNNI},
    };
    for (size_t i = 0; i < COUNT_OF(features); i++) {
        unsigned found[REGISTERS];
        cpuid(features[i].leaf, features[i].subleaf, found);
        if (found[features[i].where] & features[i].bit)
            add_word(host->features, sizeof host->features, features[i].name);
    }

    /* The brand comes in three leaves, padded with spaces at either end. */
    unsigned leaves[4][REGISTERS] = {0};
    for (unsigned i = 0; i < 3; i++)
        cpuid(0x80000002 + i, 0, leaves[i]);
    const char *brand = (const char *)leaves;
    brand += strspn(brand, " ");
    int length = strlen(brand);
    while (length && brand[length - 1] == ' ')
        length--;
    snprintf(host->processor, sizeof host->processor, "%.*s", length ? length : -1,
             length ? brand : "x86-64");
}

#elif defined(__aarch64__)

static void describe_processor(sluice_host *host) {
    strcpy(host->processor, "64-bit ARM");
    strcpy(host->features, "neon");
    if (os_cpu_has(OS_ARM_DOTPROD))
        add_word(host->features, sizeof host->features, "dotprod");
    if (os_cpu_has(OS_ARM_I8MM))
        add_word(host->features, sizeof host->features, "i8mm");
}

#else

static void describe_processor(sluice_host *host) {
    strcpy(host->processor, "unknown");
}

#endif

void sluice_describe_host(sluice_host *host) {
    os_memory memory = os_memory_now();
    *host = (sluice_host){
        .cores = os_usable_cores(), .memory = memory.total, .available_memory = memory.available};
    describe_processor(host);
    size_t count = 0;
    while (cpu_kernels_available(count))
        count++;
    while (count--)
        add_word(host->kernels, sizeof host->kernels, cpu_kernels_available(count));
}

uint32_t sluice_count_gpus(sluice_error *error) {
    loaded_backend backend;
    uint32_t count = backend_load(&backend, error) ? backend.devices : 0;
    backend_unload(&backend);
    return count;
}

static void try_gpu(const gpu_backend *table, uint32_t index, sluice_gpu *gpu) {
    uint64_t free_memory;
    gpu_device *device = table->open(index, &free_memory, &gpu->problem);
    if (device) {
        gpu->free_memory = free_memory;
        table->close(device);
    }
}

bool sluice_describe_gpu(uint32_t index, sluice_gpu *gpu, sluice_error *error) {
    loaded_backend backend;
    gpu_facts facts;
    bool ok = backend_load(&backend, error) && backend.table->describe(index, &facts, error);
    if (ok) {
        *gpu = (sluice_gpu){.capability = facts.capability, .memory = facts.memory};
        snprintf(gpu->name, sizeof gpu->name, "%s", facts.name);
        try_gpu(backend.table, index, gpu);
    }
    backend_unload(&backend);
    return ok;
}

bool sluice_describe_gpu_traits(uint32_t index, sluice_gpu_traits *traits, sluice_error *error) {
    loaded_backend backend;
    gpu_facts facts;
    bool ok = backend_load(&backend, error) && backend.table->describe(index, &facts, error);
    backend_unload(&backend);
    if (!ok)
        return false;
    /* WDDM has a watchdog on every card. */
    bool wddm = is_under_wddm(&facts);
    *traits = (sluice_gpu_traits){.memory_rate = (double)facts.memory_rate,
                                  .has_tensor_cores = facts.has_tensor_cores,
                                  .drives_display = facts.has_watchdog && !wddm,
                                  .is_under_wddm = wddm,
                                  .is_integrated = facts.is_integrated};
    return true;
}
