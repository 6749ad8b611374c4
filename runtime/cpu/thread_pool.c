#include "runtime/cpu/thread_pool.h"

#include <omp.h>
#include <stdalign.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/os.h"

/* Twice a cache line, since processors fetch lines in pairs. */
#define OWN_LINE alignas(128)

enum {
    /* An idle worker first spins, for longer than the serial steps between two loops. */
    SPIN_NS = 100000,
    /* It then stays awake but yields its core, for longer than it takes to sample and print a token. */
    AWAKE_NS = 10000000,
    SPINS_PER_CHECK = 64,
};

typedef struct {
    OWN_LINE _Atomic size_t next;
    size_t end;
} item_run;

/* Whoever lowers `unclaimed` owns an item, and the other fields stay as they are until it is finished. */
typedef struct {
    OWN_LINE _Atomic size_t unclaimed;
    _Atomic uint32_t unfinished;
    size_t items;
    parallel_task *task;
    const void *context;
} side_job;

struct thread_pool {
    OWN_LINE _Atomic uint32_t phase; /* odd while a loop may be joined */
    _Atomic uint32_t stopping;
    _Atomic bool resting;
    uint32_t size;
    uint64_t awake_ns;
    parallel_task *task;
    const void *context;
    os_thread *region_thread; /* NULL in a pool of one */

    OWN_LINE _Atomic uint32_t joined;
    OWN_LINE _Atomic uint32_t sleepers;
    side_job side;
    item_run runs[MAX_THREADS];
};

static void spin(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void take_items(thread_pool *pool, uint32_t thread) {
    for (uint32_t i = 0; i < pool->size; i++) {
        item_run *run = &pool->runs[(thread + i) % pool->size];
        while (atomic_load_explicit(&run->next, memory_order_relaxed) < run->end) {
            size_t item = atomic_fetch_add_explicit(&run->next, 1, memory_order_relaxed);
            if (item < run->end)
                pool->task(pool->context, item, thread);
        }
    }
}

static void take_side_items(side_job *job, uint32_t thread) {
    for (size_t left = job->unclaimed; left; left = job->unclaimed) {
        if (!atomic_compare_exchange_weak(&job->unclaimed, &left, left - 1))
            continue;
        job->task(job->context, job->items - left, thread);
        job->unfinished--;
    }
}

static void await_next_phase(thread_pool *pool, uint32_t phase) {
    uint64_t start = os_now_ns();
    for (uint32_t spins = 1; pool->phase == phase; spins++) {
        spin();
        if (spins % SPINS_PER_CHECK)
            continue;
        uint64_t idle_ns = os_now_ns() - start;
        if (pool->resting || idle_ns > pool->awake_ns) {
            pool->sleepers++;
            os_word_wait(&pool->phase, phase);
            pool->sleepers--;
        } else if (idle_ns > SPIN_NS) {
            os_yield();
        }
    }
}

static void run_worker(thread_pool *pool, uint32_t thread) {
    for (uint32_t phase = pool->phase; !pool->stopping; phase = pool->phase) {
        take_side_items(&pool->side, thread);
        if (phase % 2) {
            /* Either the caller sees that we joined and waits for us, or we see that the loop has closed. */
            pool->joined++;
            if (pool->phase == phase)
                take_items(pool, thread);
            pool->joined--;
        }
        await_next_phase(pool, phase);
    }
}

/* Holds one OpenMP region open for the life of the pool. The region's thread 0 only sleeps, because the
 * caller of parallel_for does that share: OMP_PROC_BIND puts the two on the same core. */
static void run_region(void *context) {
    thread_pool *pool = context;
#pragma omp parallel num_threads(pool->size)
    {
        uint32_t thread = (uint32_t)omp_get_thread_num();
        if (thread)
            run_worker(pool, thread);
        while (!pool->stopping)
            os_word_wait(&pool->stopping, 0);
    }
    /* Joins the workers, so that none runs on while the library is unloaded. */
    omp_pause_resource_all(omp_pause_soft);
}

/* OpenMP never sees the workers idle, so its standard way to forbid long spins is applied here. */
static bool wait_policy_is_passive(void) {
    char *policy = os_environment("OMP_WAIT_POLICY");
    bool is_passive = policy && string_equal_ignoring_case(policy, "passive");
    free(policy);
    return is_passive;
}

thread_pool *thread_pool_new(uint32_t size) {
    thread_pool *pool = os_pages_allocate(sizeof *pool, false);
    if (!pool)
        return NULL;
    pool->size = size;
    if (size == 1)
        return pool;
    pool->resting = true;
    pool->awake_ns = wait_policy_is_passive() ? SPIN_NS : AWAKE_NS;
    pool->region_thread = os_thread_start(run_region, pool, NULL);
    if (pool->region_thread)
        return pool;
    os_pages_free(pool, sizeof *pool);
    return NULL;
}

static void advance_phase(thread_pool *pool, uint32_t step) {
    pool->phase += step;
    if (pool->sleepers)
        os_word_wake(&pool->phase);
}

void thread_pool_free(thread_pool *pool) {
    if (!pool)
        return;
    pool->stopping = 1;
    os_word_wake(&pool->stopping);
    advance_phase(pool, 2);
    os_thread_join(pool->region_thread);
    os_pages_free(pool, sizeof *pool);
}

static void await_zero(const _Atomic uint32_t *workers) {
    for (uint32_t spins = 1; *workers; spins++) {
        spin();
        if (spins % (SPINS_PER_CHECK * SPINS_PER_CHECK) == 0)
            os_yield(); /* the last worker may be waiting for this very core */
    }
}

void parallel_for(thread_pool *pool, size_t items, parallel_task *task, const void *context) {
    if (items <= 1 || pool->size == 1) {
        for (size_t item = 0; item < items; item++)
            task(context, item, 0);
        return;
    }
    for (uint32_t i = 0; i < pool->size; i++) {
        atomic_store_explicit(&pool->runs[i].next, items * i / pool->size, memory_order_relaxed);
        pool->runs[i].end = items * (i + 1) / pool->size;
    }
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->resting, false, memory_order_relaxed);
    advance_phase(pool, 1);
    take_items(pool, 0);
    pool->phase++;
    await_zero(&pool->joined);
}

void side_job_start(thread_pool *pool, size_t items, parallel_task *task, const void *context) {
    side_job *job = &pool->side;
    job->items = items;
    job->task = task;
    job->context = context;
    job->unfinished = (uint32_t)items;
    job->unclaimed = items;
    pool->phase += 2;
}

void side_job_finish(thread_pool *pool) {
    if (pool->side.unclaimed > 1) {
        atomic_store_explicit(&pool->resting, false, memory_order_relaxed);
        advance_phase(pool, 2);
    }
    take_side_items(&pool->side, 0);
    await_zero(&pool->side.unfinished);
}

void thread_pool_rest(thread_pool *pool) {
    pool->resting = true;
}
