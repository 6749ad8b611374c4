#include "tools/speed.h"

#include "base/buffer.h"
#include "base/size.h"
#include "tools/cli.h"

double prefill_rate(const sluice_outcome *outcome) {
    return ratio((double)(outcome->prompt_count - outcome->reused_count), outcome->prefill_seconds);
}

double decode_rate(const sluice_outcome *outcome) {
    return ratio((double)saturating_sub(outcome->count, 1), outcome->decode_seconds);
}

double hit_rate(const sluice_store_stats *store) {
    return store->misses ? (double)store->hits / (double)(store->hits + store->misses) : 1;
}

double gpu_hit_rate(const sluice_store_stats *store) {
    return ratio((double)store->gpu_hits, (double)(store->hits + store->misses));
}

sluice_stats stats_since(const sluice_model *model, const sluice_stats *before) {
    sluice_stats now;
    sluice_model_stats(model, &now);
    now.store.hits -= before->store.hits;
    now.store.gpu_hits -= before->store.gpu_hits;
    now.store.misses -= before->store.misses;
    now.store.bytes_read -= before->store.bytes_read;
    now.store.prefetches -= before->store.prefetches;
    now.store.prefetches_used -= before->store.prefetches_used;
    now.store.busy_seconds -= before->store.busy_seconds;
    now.tokens -= before->tokens;
    now.wait_seconds -= before->wait_seconds;
    now.expert_seconds -= before->expert_seconds;
    now.trunk_seconds -= before->trunk_seconds;
    return now;
}

sluice_draft_stats drafts_since(const sluice_model *model, sluice_draft_stats before) {
    sluice_draft_stats now = sluice_model_draft_stats(model);
    return (sluice_draft_stats){now.passes - before.passes, now.drafted - before.drafted,
                                now.accepted - before.accepted};
}

void note_speed(const sluice_outcome *outcome, const sluice_stats *stats, sluice_draft_stats drafts) {
    byte_buffer line = {0};
    buffer_printf(&line, "prompt %zu tokens", outcome->prompt_count);
    if (outcome->reused_count)
        buffer_printf(&line, " (%zu reused)", outcome->reused_count);
    buffer_printf(&line, ", %.1f/s | reply %zu tokens", prefill_rate(outcome), outcome->count);
    if (outcome->count > 1)
        buffer_printf(&line, ", %.1f/s", decode_rate(outcome));
    if (drafts.drafted)
        buffer_printf(&line, " | %.0f of %.0f drafts accepted", (double)drafts.accepted,
                      (double)drafts.drafted);
    if (stats->store.hits + stats->store.misses)
        buffer_printf(&line, " | hit rate %.1f%%, %s read", 100 * hit_rate(&stats->store),
                      size_format(stats->store.bytes_read).text);
    if (stats->store.gpu_hits)
        buffer_printf(&line, ", %.1f%% in VRAM", 100 * gpu_hit_rate(&stats->store));
    cli_note("%s | memory %s", buffer_text(&line), size_format(stats->peak_memory).text);
    buffer_free(&line);
}
