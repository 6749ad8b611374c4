/* Rows are added in the order of their chance to yield a token, and the plan stops where the rate is best.
 * Costs grow more slowly than rows, so a long draft may pay where a short one does not. */
#include "runtime/text/draft_plan.h"

/* Chances and costs are estimates, so a draft has to promise this much more than breaking even. */
#define LEAST_GAIN 1.08

/* That the offer's next guess, and all that are chosen, are right. */
static double next_chance(const draft_offer *offer) {
    double chance = 1;
    for (uint32_t i = 0; i <= offer->chosen; i++)
        chance *= offer->chances[i];
    return chance;
}

static bool is_owed(const draft_offer *offer) {
    return offer->chosen < offer->least;
}

static draft_offer *best_offer(draft_offer *offers, size_t count) {
    draft_offer *best = NULL;
    double best_merit = 0;
    for (draft_offer *offer = offers; offer < offers + count; offer++) {
        double merit = offer->chosen < offer->count ? next_chance(offer) + is_owed(offer) : 0;
        if (merit > best_merit) {
            best = offer;
            best_merit = merit;
        }
    }
    return best;
}

double plan_drafts(draft_offer *offers, size_t count, draft_setting setting) {
    draft_offer *added[MAX_COSTED_ROWS];
    uint32_t tried = 0, kept = 0;
    for (size_t i = 0; i < count; i++)
        offers[i].chosen = 0;
    double tokens = setting.rows, best = tokens / (pass_cost(setting.costs, setting.rows) + setting.overhead);
    double least = best * LEAST_GAIN;
    for (draft_offer *next; setting.rows + tried < setting.row_limit && (next = best_offer(offers, count));) {
        bool is_forced = is_owed(next);
        tokens += next_chance(next);
        next->chosen++;
        added[tried++] = next;
        double rate = tokens / (pass_cost(setting.costs, setting.rows + tried) + setting.overhead);
        if (is_forced || (rate > best && rate > least)) {
            best = rate;
            kept = tried;
            least = is_forced ? rate * LEAST_GAIN : least;
        }
    }
    while (tried > kept)
        added[--tried]->chosen--;
    return best;
}
