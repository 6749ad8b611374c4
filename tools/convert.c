#include "base/os.h"
#include "tools/conversion.h"
#include "tools/model.h"
#include "tools/prompt.h"

typedef struct {
    const char *source, *text_path;
    bool calibrate, no_calibrate;
    conversion_flags flags;
} settings;

static const cli_option options[] = {
    {CLI_FIELD(settings, source), "SRC",
     "a folder of safetensors, a GGUF file, hf:ORG/NAME[/FILE.gguf][@REVISION], or a container whose "
     "prediction layers are only "
     "stored"},
    {CLI_FIELD(settings, calibrate), "--calibrate",
     "make a closer container of the same size, by running a text through a draft first (default: with "
     "--experts "
     "q3 or q2.5)"},
    {CLI_FIELD(settings, no_calibrate), "--no-calibrate", "convert in one pass, whatever the types"},
    {CLI_FIELD(settings, text_path), "--calibration-text FILE",
     "calibrate on this, in place of the varied text that ships with Sluice"},
    {CLI_FIELD(settings, flags.options.calibration), "--calibration FILE",
     "use a finished calibration, from `sluice calibrate`"},
    {CLI_RANGE(settings, flags.ram, 1, 0), "--ram SIZE",
     "bound on the whole process, such as 8G (default: what the machine can spare)"},
    CLI_GROUP(settings, flags, conversion_options, "The container"),
};

static bool read_text(const settings *given, byte_buffer *text, sluice_error *error) {
    const conversion_flags *flags = &given->flags;
    /* UTF-16 is held beside its UTF-8. */
    uint64_t limit = min_u64(MAX_PROMPT_FILE_BYTES, flags->ram ? flags->ram / 4 : UINT64_MAX);
    return (!flags->output || check_not_input(flags->output, given->text_path, &(model_flags){0}, error)) &&
           read_lines(given->text_path, limit, text, error);
}

static bool convert(const void *parsed, sluice_error *error) {
    const settings *given = parsed;
    bool calibrates = given->calibrate || given->text_path;
    if (calibrates && given->no_calibrate)
        return fail(error, SLUICE_E_ARGUMENT, "--no-calibrate contradicts %s; leave one out",
                    given->calibrate ? "--calibrate" : "--calibration-text");
    byte_buffer text = {0};
    conversion_flags flags = given->flags;
    flags.calibrate = calibrates ? SLUICE_ON : given->no_calibrate ? SLUICE_OFF : SLUICE_AUTO;
    flags.text = given->text_path ? &text : NULL;
    if (flags.ram)
        os_heap_keep_small();
    bool ok = (!given->text_path || read_text(given, &text, error)) &&
              make_container(sluice_converter_convert, given->source, &flags, error);
    buffer_free(&text);
    return ok;
}

const cli_command convert_command = {
    .name = "convert",
    .summary = "Make a container from a Hugging Face checkpoint or a GGUF file",
    .usage = "SRC -o M.slab [options]",
    .details = "A model on the hub is converted as it arrives, so unless it is calibrated, only the "
               "container takes up space. For a gated one, set HF_TOKEN or run `hf auth login`. If the work "
               "is interrupted, the same command carries on where it stopped.\n",
    .examples = "sluice convert hf:ibm-granite/granite-3.1-1b-a400m-instruct -o granite.slab\n"
                "sluice convert hf:Qwen/Qwen3-30B-A3B --dry-run\n"
                "sluice convert ./checkpoint -o model.slab --trunk q4\n"
                "sluice convert ./checkpoint -o model.slab --calibrate --ram 8G\n",
    .options = CLI_TABLE(options),
    CLI_DEFAULTS(settings, .flags.options.check_text = sluice_text_check),
    .run = convert,
};
