/* The threads that compute on the CPU. Workers are OpenMP threads that last as long as the pool. They spin
 * between loops and between tokens, and sleep when the pause is longer. A loop never waits for a worker that
 * has not joined it, so one that is asleep or descheduled costs only its own share. */
#ifndef RUNTIME_CPU_THREAD_POOL_H
#define RUNTIME_CPU_THREAD_POOL_H

#include <stddef.h>
#include <stdint.h>

enum { MAX_THREADS = 256 };

typedef struct thread_pool thread_pool;

/* `thread` is below the pool's size, and no two running tasks share it. */
typedef void parallel_task(const void *context, size_t item, uint32_t thread);

/* `size` counts the caller of parallel_for, and is 1 to MAX_THREADS. NULL when out of memory or threads. */
thread_pool *thread_pool_new(uint32_t size);
void thread_pool_free(thread_pool *pool);

/* Runs `task` for every item and returns when all are done. The caller is thread 0. Any thread may call, one
 * at a time, but a task may not. Each thread starts on its own run of consecutive items, which keeps its
 * prefetches useful, and then helps the others. */
void parallel_for(thread_pool *pool, size_t items, parallel_task *task, const void *context);

/* Gives the workers items to run while the caller goes on, even with loops of its own: a worker joins those
 * once no such item is left. Workers that sleep are not woken for it. One side job may be open at a time. */
void side_job_start(thread_pool *pool, size_t items, parallel_task *task, const void *context);
/* Helps with the items that are left, and returns when all are done. */
void side_job_finish(thread_pool *pool);

/* Puts the workers to sleep until the next loop. Call it before a long wait, such as for a drive. */
void thread_pool_rest(thread_pool *pool);

#endif
