/* A monitor for several conversions of one source, which passes on only once what each would note anew. */
#ifndef CONVERT_RELAY_H
#define CONVERT_RELAY_H

#include "base/buffer.h"

/* Starts as {0} but for `user`. Free `heard` at the end. */
typedef struct {
    const sluice_monitor *user;
    bool remembers;      /* notes are not passed on again */
    bool is_mute;        /* nor the first time */
    const char *writing; /* if not NULL, what to call the stage of that name */
    byte_buffer heard;   /* lines, each with its NUL */
} relay;

sluice_monitor relay_monitor(relay *self);

#endif
