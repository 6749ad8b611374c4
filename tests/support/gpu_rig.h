/* Making a model's cards fail, on any driver. */
#ifndef TESTS_SUPPORT_GPU_RIG_H
#define TESTS_SUPPORT_GPU_RIG_H

#include "runtime/session/engine.h"

void lose_card(sluice_model *model, uint32_t index);
/* Loses whichever card the host is about to wait for, at the `count`th wait from now. For one model at a
 * time. */
void lose_card_at_wait(sluice_model *model, uint32_t count);

#endif
