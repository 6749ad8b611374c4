/* The chance that a guess is right, by a logistic regression that learns from each guess as the text goes on.
 */
#ifndef BASE_ODDS_H
#define BASE_ODDS_H

#include <math.h>
#include <stdbool.h>

enum { ODDS_TERMS = 4 };

/* What is known of a guess, or the weight of each such sign. The first sign is always 1. */
typedef struct {
    float of[ODDS_TERMS];
} odds_terms;

static inline float odds_chance(const odds_terms *weights, odds_terms signs) {
    float sum = 0;
    for (int i = 0; i < ODDS_TERMS; i++)
        sum += weights->of[i] * signs.of[i];
    return 1 / (1 + expf(-sum));
}

static inline void odds_learn(odds_terms *weights, odds_terms signs, bool was_right, float rate) {
    float step = rate * ((float)was_right - odds_chance(weights, signs));
    for (int i = 0; i < ODDS_TERMS; i++)
        weights->of[i] += step * signs.of[i];
}

#endif
