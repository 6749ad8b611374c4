/* Timing a small piece of work, to predict how long much more of it will take. */
#ifndef BASE_STOPWATCH_H
#define BASE_STOPWATCH_H

#include "base/os.h"

/* Repeats the work for a few milliseconds. The quickest run is the one that other programs disturbed least.
 */
static inline double quickest_seconds(void (*work)(void *context), void *context) {
    const double patience = 0.003;
    double quickest = 0;
    for (double first = os_seconds(), start = first; start - first < patience;) {
        work(context);
        double end = os_seconds();
        if (start == first || end - start < quickest)
            quickest = end - start;
        start = end;
    }
    return quickest;
}

#endif
