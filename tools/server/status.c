/* What GET can ask for: health, the model, Prometheus metrics, and the page's live figures. */
#include <stdlib.h>

#include "base/json.h"
#include "tools/server/http.h"
#include "tools/speed.h"

/* Releases `value`. */
static bool send_json(exchange *call, json_t *value) {
    byte_buffer body = {0};
    write_json(&body, value);
    return http_send_buffer(call, "application/json", &body);
}

bool get_health(exchange *call) {
    return send_json(call, json_pack("{s:s}", "status", "ok"));
}

/* Anthropic's date is that of a model's release, and the epoch where that is unknown. */
static json_t *describe_model(const exchange *call) {
    const server *owner = call->owner;
    json_int_t context = owner->info->context;
    if (call->is_anthropic)
        return json_pack("{s:s, s:s, s:s, s:s, s:s, s:I}", "id", owner->name, "type", "model", "display_name",
                         owner->name, "created_at", "1970-01-01T00:00:00Z", "lifecycle", "active",
                         "max_input_tokens", context);
    return json_pack("{s:s, s:s, s:I, s:s, s:I}", "id", owner->name, "object", "model", "created",
                     (json_int_t)owner->started, "owned_by", "sluice", "max_model_len", context);
}

bool get_models(exchange *call) {
    const char *name = call->owner->name;
    json_t *page = call->is_anthropic
                       ? json_pack("{s:b, s:s, s:s}", "has_more", false, "first_id", name, "last_id", name)
                       : json_pack("{s:s}", "object", "list");
    return send_json(call, json_with_members(page, json_pack("{s:[o]}", "data", describe_model(call))));
}

/* As in a completion, any name stands for the one model. */
bool get_model(exchange *call) {
    return send_json(call, describe_model(call));
}

static json_t *first_token(const server *owner, const int32_t *ids, size_t count) {
    return count ? token_json(owner->text, ids[0]) : json_null();
}

/* lm-eval asks for it before it trusts /tokenize. */
bool get_tokenizer(exchange *call) {
    const server *owner = call->owner;
    const sluice_text_info *info = sluice_text_describe(owner->text);
    token_list start = {0};
    os_mutex_lock(call->parsing);
    sluice_text_limit_memory(owner->text, UNLIMITED);
    bool ok =
        sluice_encode(owner->text, "", 0, SLUICE_ENCODE_START, &start.ids, &start.count, &call->error.cause);
    os_mutex_unlock(call->parsing);
    if (!ok)
        return http_send_error(call, &(api_error){MHD_HTTP_BAD_REQUEST, .cause = call->error.cause});
    json_t *tokens = json_pack("{s:o, s:o}", "bos_token", first_token(owner, start.ids, start.count),
                               "eos_token", first_token(owner, info->stop_ids, info->stop_id_count));
    token_list_free(&start);
    return send_json(call, tokens);
}

bool get_metrics(exchange *call) {
    server_counters now = queue_counters(call->owner->queue);
    const sluice_store_stats *store = &now.model.stats.store;
    const struct {
        const char *name, *help;
        double value;
    } metrics[] = {
        {"requests_total", "Completions answered", now.answered},
        {"requests_failed_total", "Completions that ended in an error while running", now.failed},
        {"requests_abandoned_total", "Completions whose client left", now.abandoned},
        {"requests_turned_away_total", "Completions refused for a full queue", now.turned_away},
        {"requests_waiting", "Completions in the queue", now.waiting},
        {"requests_running", "Completions being computed", now.running},
        {"replies_paused", "Replies that wait for their reader or for memory", now.model.paused},
        {"evictions_total", "Times that a reply gave up its KV cache to make room", now.model.evictions},
        {"decode_steps_total", "Steps that gave each reply in progress its next tokens",
         now.model.decode_steps},
        {"prompt_tokens_total", "Tokens of prompts, cached or not", now.prompt_tokens},
        {"cached_tokens_total", "Tokens of prompts that needed no prefill", now.cached_tokens},
        {"restored_tokens_total", "Tokens read from the prompt cache on disk",
         now.model.prompt_cache.restored_tokens},
        {"prompt_cache_written_bytes_total", "Bytes written to that cache",
         now.model.prompt_cache.written_bytes},
        {"prompt_cache_pending", "Prompts that are being written to it", now.model.prompt_cache.pending},
        {"completion_tokens_total", "Tokens written", now.completion_tokens},
        {"drafted_tokens_total", "Guesses that were checked", now.drafted_tokens},
        {"accepted_tokens_total", "Guesses that were right, and saved a pass", now.accepted_tokens},
        {"prefill_seconds_total", "Time spent on prompts", now.model.prefill_seconds},
        {"decode_seconds_total", "Time spent writing", now.model.decode_seconds},
        {"disk_wait_seconds_total", "Time spent waiting for experts", now.model.stats.wait_seconds},
        {"expert_hits_total", "Experts found in memory", store->hits},
        {"expert_misses_total", "Experts read from disk", store->misses},
        {"read_bytes_total", "Bytes of experts read", store->bytes_read},
        {"expert_cache_bytes", "Memory that holds experts", store->cached_bytes},
        {"resident_bytes", "Memory of the process", os_resident_bytes()},
        {"budget_bytes", "Bound on the memory of the process", call->owner->info->ram},
    };
    byte_buffer body = {0};
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        const char *name = metrics[i].name;
        buffer_printf(&body, "# HELP sluice_%s %s.\n# TYPE sluice_%s %s\nsluice_%s %.15g\n", name,
                      metrics[i].help, name, string_ends_with(name, "_total") ? "counter" : "gauge", name,
                      metrics[i].value);
    }
    return http_send_buffer(call, "text/plain; version=0.0.4; charset=utf-8", &body);
}

/* One digit, a sluice_tier, for each of [layers, experts]. */
static json_t *describe_tiers(const server *owner) {
    size_t count = (size_t)owner->info->layers * owner->info->experts;
    uint8_t *tiers = calloc(count + 1, 1);
    if (!tiers)
        return NULL;
    sluice_model_tiers(owner->model, tiers);
    for (size_t i = 0; i < count; i++)
        tiers[i] += '0';
    json_t *digits = json_stringn((const char *)tiers, count);
    free(tiers);
    return digits;
}

bool get_status(exchange *call) {
    const server *owner = call->owner;
    const sluice_model_info *info = owner->info;
    server_counters now = queue_counters(owner->queue);
    // clang-format off
    return send_json(call, json_pack(
        "{s:s, s:s, s:s, s:s?, s:i, s:i, s:i, s:I, s:o, s:f, s:I, s:f, s:I, s:I, s:I, s:I, s:I, s:I}",
        "model", owner->name, "family", info->family, "kernels", info->kernels, "gpu", now.model.gpu,
        "layers", (int)info->layers, "experts", (int)info->experts,
        "experts_per_token", (int)info->experts_per_token, "context", (json_int_t)info->context,
        "tiers", describe_tiers(owner),
        "busy_seconds", now.model.stats.wait_seconds + now.model.stats.expert_seconds + now.model.stats.trunk_seconds,
        "tokens", (json_int_t)now.model.stats.tokens,
        "hit_rate", hit_rate(&now.model.stats.store),
        "hits", (json_int_t)now.model.stats.store.hits, "misses", (json_int_t)now.model.stats.store.misses,
        "bytes_read", (json_int_t)now.model.stats.store.bytes_read,
        "memory", (json_int_t)os_resident_bytes(), "budget", (json_int_t)info->ram,
        "requests", (json_int_t)now.waiting + (json_int_t)now.running));
    // clang-format on
}
