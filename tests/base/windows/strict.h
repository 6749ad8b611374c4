/* Wine forgives what Windows does not. strict.c is linked into every Windows test, and into
 * strict-sluice.exe, and stands between base/windows/ and the system:
 *
 * - An unbuffered read fails unless its offset, size and address are multiples of a 4 KiB sector.
 * - An unbuffered or queued read spoils its buffer at once and completes later, the newest first.
 * - A queued unbuffered read of a file that has been mapped, or read through the cache, is counted, and the
 *   first is reported on standard error: Windows would serve those one at a time.
 * - No more can be locked than the minimum working set, less a little. */
#ifndef TESTS_BASE_WINDOWS_STRICT_H
#define TESTS_BASE_WINDOWS_STRICT_H

#include <stdint.h>

/* The minimum working set cannot be raised past this. */
extern uint64_t strict_working_set_ceiling;

uint64_t strict_locked_bytes(void);
/* Also forgets them, and the files. */
unsigned strict_take_serial_reads(void);

#endif
