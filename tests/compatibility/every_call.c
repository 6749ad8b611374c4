/* Calls every released function, and prints the results that must not change.
 * usage: every_call CHECKPOINT M.slab KERNELS F.trace
 * It writes in the working folder, and into the container's manifest. */
#include "client.h"

static const int32_t IDS[] = {5, 80, 13, 200, 7, 7, 91, 150};
enum { ID_COUNT = sizeof IDS / sizeof *IDS };

static const sluice_chat CHAT = {.messages = "[{\"role\": \"user\", \"content\": \"Open the gates.\"}]"};

static bool count_progress(void *calls, const char *stage, uint64_t done, uint64_t total) {
    *(int *)calls += stage && done <= total;
    return true;
}

static void use_converter(const char *checkpoint, const char *path, const sluice_options *options) {
    sluice_calibration_request request = {
        .ids = IDS, .count = ID_COUNT, .block = 64, .output = "calibration"};
    sluice_calibration_report learned;
    CHECK(sluice_calibrate(path, &request, options, NULL, &learned, &error));
    printf("calibrated: %" PRIu64 " %u %" PRIu64 " %" PRIu64 "\n", learned.tokens, learned.block,
           learned.experts, learned.experts_reached);

    int calls = 0;
    sluice_monitor monitor = {.progress = count_progress, .context = &calls};
    sluice_convert_options wanted = {.experts = "q6", .check_text = sluice_text_check};
    sluice_convert_report report;
    CHECK(sluice_synth(checkpoint, "random.slab", &wanted, NULL, &report, &error));
    printf("random: %s %u %" PRIu64 "\n", report.family, report.layers, report.expert_bytes);
    wanted.calibration = request.output;
    CHECK(sluice_convert(checkpoint, "converted.slab", &wanted, &monitor, &report, &error) && calls);
    /* Which slab loses most is up to the quantizer. */
    printf("converted: %s %" PRIu64 " %" PRIu64 " %u %.13s\n", report.family, report.source_tensors,
           report.token_kv_bytes, report.worst_count, report.worst[0].name);
    CHECK(report.worst[0].error > report.error && report.worst[0].error < 0.04);
    CHECK(sluice_export("converted.slab", "exported", NULL, &error));
}

static void use_container(const char *path) {
    CHECK(!sluice_container_open("missing.slab", &error) && error.status == SLUICE_E_NOT_FOUND);
    sluice_container *file = sluice_container_open(path, &error);
    CHECK(file);
    sluice_container_info info = sluice_container_describe(file);
    printf("container: %u %" PRIx64 " %" PRIu64 " %s\n", info.format, info.identity, info.slab_count,
           info.slab_types[2]);
    for (size_t i = 0; i < info.part_count; i++) {
        sluice_part part = sluice_container_part(file, i);
        printf("%s %s %u %" PRIu64 " %" PRIx64 "\n", sluice_part_kind_name(part.kind), part.name, part.layer,
               part.offset, part.checksum);
    }
    size_t size;
    char *description = sluice_container_text(file, "description", &size, &error);
    CHECK(description);
    print_hash("description", description, size);
    sluice_container_free_text(description);
    sluice_container_close(file);

    sluice_verdict verdict;
    CHECK(sluice_verify(path, NULL, &verdict, &error) && verdict.bytes == info.file_bytes);
    sluice_verdict_free(&verdict);
    CHECK(sluice_repair(path, "copy.slab", NULL, &verdict, &error) && !verdict.damage_count);
    sluice_verdict_free(&verdict);
}

static void use_tokenizer(sluice_text *text) {
    const char *source = "{{ messages[0].content }} écluses<|im_end|>";
    printf("vocabulary: %u\n", sluice_text_describe(text)->vocabulary);
    CHECK(sluice_text_set_template(text, source, strlen(source), &error));
    char *prompt, *decoded;
    int32_t *ids;
    size_t size, count;
    CHECK(sluice_chat_render(text, &CHAT, &prompt, &size, &error));
    CHECK(sluice_encode(text, prompt, size, SLUICE_ENCODE_START | SLUICE_ENCODE_PLAIN, &ids, &count, &error));
    print_hash(prompt, ids, count * sizeof *ids);
    CHECK(sluice_decode(text, ids, count, &decoded, NULL, &error) && !strcmp(decoded, prompt));
    const char *bytes = sluice_token_bytes(text, ids[0], &size);
    print_hash("first token", bytes, size);
    sluice_text_free(decoded);
    sluice_text_free(ids);
    sluice_text_free(prompt);
}

static void print_part(void *context, const sluice_reply_part *part) {
    (void)context;
    printf("part %d: %s\n", (int)part->kind, part->text);
}

static bool take_token(void *reply, const sluice_token *token) {
    printf("token %d: %a %d\n", token->id, token->logprobs->chosen, token->logprobs->top[1].token);
    return sluice_reply_feed(reply, token->text, token->size, &error);
}

static void use_generation(const sluice_text *text, sluice_model *model) {
    sluice_logit_bias bias = {40, 2};
    sluice_sampling sampling = {.temperature = 0.8f, .top_k = 50, .top_p = 0.9f, .min_p = 0.01f, .seed = 7};
    sampling.biases = &bias, sampling.bias_count = 1, sampling.logprobs = true, sampling.top_logprobs = 2;
    CHECK(sluice_sampling_check(&sampling, sluice_model_describe(model)->vocabulary, &error));
    int32_t *ids;
    sluice_request request = {.max_tokens = 12, .sampling = &sampling, .on_token = take_token};
    CHECK(sluice_chat_encode(text, &CHAT, &ids, &request.prompt_count, &error));
    request.prompt = ids;
    request.context = sluice_reply_new(text, &CHAT, print_part, NULL, &error);
    sluice_session *session = sluice_model_session_for(model, ids, request.prompt_count, &error);
    sluice_outcome outcome;
    CHECK(request.context && session && sluice_generate(text, session, &request, &outcome, &error));
    CHECK(sluice_reply_finish(request.context, &error));
    printf("outcome: %d %zu %zu %s\n", (int)outcome.finish, outcome.prompt_count, outcome.count,
           outcome.text);
    sluice_reply_free(request.context);
    sluice_outcome_free(&outcome);
    sluice_text_free(ids);
}

static void use_session(sluice_model *model) {
    size_t count = (size_t)ID_COUNT * sluice_model_describe(model)->vocabulary, reused;
    float *logits = calloc(count, sizeof *logits);
    sluice_session *session = sluice_session_new(model, &error);
    CHECK(logits && session && sluice_session_feed(session, IDS, ID_COUNT, logits, NULL, &error));
    print_hash("fed", logits, count * sizeof *logits);
    char *attachment;
    CHECK(sluice_session_save(session, "session", "attached", &error));
    sluice_session_clear(session);
    CHECK(sluice_session_load(session, "session", &attachment, &error));
    CHECK(sluice_session_prefill(session, IDS, ID_COUNT - 2, &reused, NULL, &error) && reused);
    print_session(attachment, session);
    sluice_text_free(attachment);
    sluice_session_free(session);
    free(logits);
}

static void use_model(const char *path, const sluice_options *options) {
    sluice_text *text = sluice_text_open(path, &error);
    sluice_model *model = sluice_model_open(path, options, &error);
    CHECK(text && model);
    const sluice_model_info *info = sluice_model_describe(model);
    printf("model: %s %s %u %u %u %u %u %" PRIu64 "\n", info->family, info->kernels, info->layers,
           info->experts, info->context, info->threads, info->gpu_layers, info->expert_bytes_per_token);
    use_session(model);
    use_generation(text, model);
    use_tokenizer(text);

    sluice_stats stats;
    sluice_model_stats(model, &stats);
    CHECK(stats.store.io == options->io && stats.store.bytes_read && stats.peak_memory);
    printf("tokens: %" PRIu64 "\n", stats.tokens);
    uint8_t *tiers = calloc(info->layers, info->experts);
    CHECK(tiers);
    sluice_model_tiers(model, tiers);
    CHECK(memchr(tiers, SLUICE_TIER_RAM, (size_t)info->layers * info->experts));
    free(tiers);
    sluice_model_close(model);
    sluice_text_close(text);
}

static void use_placement(const char *path, const sluice_options *options, const char *trace) {
    sluice_rates rates;
    CHECK(sluice_measure_memory(1, 1 << 28, &rates.memory, &error) && rates.memory > 0);
    CHECK(sluice_measure_disk(path, 1 << 16, &rates.disk, &error) && rates.disk > 0);
    sluice_outline *outline = sluice_outline_open(path, NULL, &error);
    sluice_plan plan;
    CHECK(outline && sluice_plan_model(outline, options, rates, &plan, &error) && plan.tokens_per_second > 0);
    printf("plan: %s %u %" PRIu64 " %" PRIu64 "\n", plan.family, plan.context, plan.ram, plan.slabs);
    sluice_outline_close(outline);

    sluice_placement placement;
    CHECK(sluice_placement_write(path, NULL, &error));
    CHECK(sluice_placement_read(path, false, NULL, &placement, &error) &&
          placement.heat[placement.ranking[0]]);
    printf("placement: %" PRIu64 " %u\n", placement.generation, placement.ranked);
    sluice_placement_free(&placement);
    sluice_replay_report report;
    CHECK(sluice_replay(trace, 4, NULL, &report, &error));
    printf("replay: %" PRIu64 " %" PRIu64 "\n", report.tokens, report.hits + report.misses);
}

/* The tests hide any GPU. */
static void use_devices(void) {
    sluice_host host;
    sluice_describe_host(&host);
    printf("host: %s %u %" PRIu64 "\n", host.processor, host.cores, host.memory);
    sluice_gpu gpu;
    CHECK(sluice_count_gpus(&error) == 0 && error.status == SLUICE_E_DEVICE);
    CHECK(!sluice_describe_gpu(0, &gpu, &error));
}

int main(int argc, char **argv) {
    CHECK(argc == 5);
    const char *path = argv[2];
    sluice_options options = {.ram = 1 << 29,
                              .gpu = "off",
                              .kernels = argv[3],
                              .io = SLUICE_IO_BUFFERED,
                              .threads = 1,
                              .context = 256};
    use_container(path);
    use_converter(argv[1], path, &options);
    use_model(path, &options);
    use_placement(path, &options, argv[4]);
    use_devices();
    return 0;
}
