#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/json.h"
#include "base/size.h"
#include "sluice/devices.h"
#include "tools/cli.h"

typedef struct {
    bool json;
} settings;

static const cli_option options[] = {
    {CLI_FIELD(settings, json), "--json", "print the result as JSON"},
};

typedef struct {
    sluice_gpu gpu;
    sluice_gpu_traits traits;
} card;

typedef struct {
    sluice_host host;
    card *gpus;
    uint32_t gpu_count;
    sluice_error why_none;
} machine;

static const char *message_of(const sluice_error *error) {
    return error->status == SLUICE_OK ? NULL : error->message;
}

static json_t *words_json(const char *words) {
    json_t *array = json_array();
    while (*words) {
        size_t length = strcspn(words, " ");
        array = json_with_item(array, json_stringn(words, length));
        words += length + (words[length] == ' ');
    }
    return array;
}

static json_t *gpu_json(const card *one, uint32_t index) {
    const sluice_gpu *gpu = &one->gpu;
    const sluice_gpu_traits *traits = &one->traits;
    return json_pack("{s:i, s:s, s:i, s:I, s:I, s:s?, s:f, s:b, s:b, s:b, s:b}", "index", (int)index, "name",
                     gpu->name, "capability", (int)gpu->capability, "memory", (json_int_t)gpu->memory,
                     "free_memory", (json_int_t)gpu->free_memory, "problem", message_of(&gpu->problem),
                     "memory_rate", traits->memory_rate, "tensor_cores", traits->has_tensor_cores, "display",
                     traits->drives_display, "wddm", traits->is_under_wddm, "integrated",
                     traits->is_integrated);
}

static json_t *machine_json(const machine *found) {
    const sluice_host *host = &found->host;
    json_t *gpus = json_array();
    for (uint32_t i = 0; i < found->gpu_count; i++)
        gpus = json_with_item(gpus, gpu_json(&found->gpus[i], i));
    return json_pack("{s:{s:s, s:o, s:o, s:i}, s:I, s:I, s:o, s:s?}", "cpu", "name", host->processor,
                     "features", words_json(host->features), "kernels", words_json(host->kernels), "cores",
                     (int)host->cores, "memory", (json_int_t)host->memory, "available_memory",
                     (json_int_t)host->available_memory, "gpus", gpus, "no_gpu_because",
                     message_of(&found->why_none));
}

static void print_traits(const sluice_gpu_traits *traits) {
    const struct {
        bool applies;
        const char *words;
    } remarks[] = {
        {!traits->has_tensor_cores, "has no tensor cores, so prompts are slower"},
        {traits->is_integrated, "shares the host's memory, so --ram bounds both"},
        {traits->drives_display && !traits->is_integrated,
         "drives a display, so more of its memory is left free"},
        {traits->is_under_wddm,
         "is under WDDM, so more of its memory is left free and less RAM is page-locked"},
    };
    for (size_t i = 0; i < COUNT_OF(remarks); i++)
        if (remarks[i].applies)
            cli_print("          %s\n", remarks[i].words);
}

static void print_gpu(const card *one, unsigned index) {
    const sluice_gpu *gpu = &one->gpu;
    cli_print("GPU %-6u%s, sm_%u, %s", index, gpu->name, (unsigned)gpu->capability,
              size_format(gpu->memory).text);
    if (message_of(&gpu->problem)) {
        cli_print("\n          %s\n", gpu->problem.message);
        return;
    }
    if (one->traits.memory_rate > 0)
        cli_print(" at %.0f GB/s", one->traits.memory_rate / 1e9);
    cli_print(", %s free\n", size_format(gpu->free_memory).text);
    print_traits(&one->traits);
}

static void print_machine(const machine *found) {
    const sluice_host *host = &found->host;
    cli_print("CPU       %s, %u usable core%s\n", host->processor, (unsigned)host->cores,
              host->cores == 1 ? "" : "s");
    cli_print("Features  %s\n", host->features[0] ? host->features : "none that the kernels use");
    cli_print("Kernels   %s\n", host->kernels);
    cli_print("Memory    %s, %s available\n", size_format(host->memory).text,
              size_format(host->available_memory).text);
    if (!found->gpu_count)
        cli_print("GPU       none: %s\n", found->why_none.message);
    for (uint32_t i = 0; i < found->gpu_count; i++)
        print_gpu(&found->gpus[i], i);
}

static bool devices(const void *parsed, sluice_error *error) {
    const settings *given = parsed;
    machine found = {0};
    sluice_describe_host(&found.host);
    found.gpu_count = sluice_count_gpus(&found.why_none);
    found.gpus = calloc(found.gpu_count + 1, sizeof *found.gpus);
    if (!found.gpus)
        return fail_memory(error);
    for (uint32_t i = 0; i < found.gpu_count; i++) {
        sluice_error problem;
        card *one = &found.gpus[i];
        if (!sluice_describe_gpu_traits(i, &one->traits, &problem) ||
            !sluice_describe_gpu(i, &one->gpu, &problem))
            one->gpu = (sluice_gpu){.name = "unknown", .problem = problem};
    }

    bool ok = true;
    if (given->json)
        ok = cli_print_json(machine_json(&found), error);
    else
        print_machine(&found);
    free(found.gpus);
    return ok;
}

const cli_command devices_command = {
    .name = "devices",
    .summary = "List the processor, the memory and the GPUs",
    .details =
        "Opens each GPU and tests it. Where there is none, or one cannot be used, it gives the reason and "
        "still exits with 0.\n",
    .examples = "sluice devices\n"
                "sluice devices --json\n",
    .options = CLI_TABLE(options),
    CLI_DEFAULTS(settings, .json = false),
    .run = devices,
};
