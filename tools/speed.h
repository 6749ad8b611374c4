/* How fast a model ran: the figures that run, chat, bench and the server report. */
#ifndef TOOLS_SPEED_H
#define TOOLS_SPEED_H

#include "sluice/text.h"

/* 0 if `whole` is 0. */
static inline double ratio(double amount, double whole) {
    return whole > 0 ? amount / whole : 0;
}

double prefill_rate(const sluice_outcome *outcome);
double decode_rate(const sluice_outcome *outcome);
/* 1 for a model that asked for no expert. */
double hit_rate(const sluice_store_stats *store);
/* The share of requests for an expert that found it in VRAM. */
double gpu_hit_rate(const sluice_store_stats *store);

/* The model's statistics, with counters that start from `before`. */
sluice_stats stats_since(const sluice_model *model, const sluice_stats *before);

sluice_draft_stats drafts_since(const sluice_model *model, sluice_draft_stats before);

/* One line on stderr: speed, drafts, hit rate and memory. */
void note_speed(const sluice_outcome *outcome, const sluice_stats *stats, sluice_draft_stats drafts);

#endif
