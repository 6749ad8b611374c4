#include "sluice/text.h"
#include "tools/conversion.h"

typedef struct {
    const char *source;
    conversion_flags flags;
} settings;

static const cli_option options[] = {
    {CLI_FIELD(settings, source), "SRC",
     "a folder of safetensors, hf:ORG/NAME[@REVISION], or a container whose prediction layers are only "
     "stored"},
    {CLI_FIELD(settings, flags.options.calibration), "--calibration FILE",
     "from `sluice calibrate`: makes q2, q4 and q6 closer to the source, and seeds the heat"},
    CLI_GROUP(settings, flags, conversion_options, "The container"),
};

static bool convert(const void *parsed, sluice_error *error) {
    const settings *given = parsed;
    return make_container(sluice_converter_convert, given->source, &given->flags, error);
}

const cli_command convert_command = {
    .name = "convert",
    .summary = "Make a container from a Hugging Face checkpoint",
    .usage = "SRC -o M.slab [options]",
    .details =
        "A model on the hub is converted as it arrives, so only the container takes up space. For a gated "
        "one, set HF_TOKEN or run `hf auth login`. If the work is interrupted, the same command carries on "
        "where it stopped.\n",
    .examples = "sluice convert hf:ibm-granite/granite-3.1-1b-a400m-instruct -o granite.slab\n"
                "sluice convert hf:Qwen/Qwen3-30B-A3B --dry-run\n"
                "sluice convert ./checkpoint -o model.slab --trunk q4\n",
    .options = CLI_TABLE(options),
    CLI_DEFAULTS(settings, .flags.options.check_text = sluice_text_check),
    .run = convert,
};
