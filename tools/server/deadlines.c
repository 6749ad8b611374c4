#include "tools/server/deadlines.h"

#include <math.h>
#include <stdlib.h>

#define PATROL_NS ((uint64_t)250 * 1000 * 1000)

struct deadline {
    deadlines *all;
    deadline *next;
    os_socket socket;
    _Atomic double expires, heard;
    bool is_dropped;
};

struct deadlines {
    double seconds;
    size_t most_waiting;
    os_mutex *lock;
    os_condition *stopping;
    os_thread *thread;
    deadline *first;
    bool stop;
};

static void drop(deadline *one) {
    one->is_dropped = true;
    os_socket_shutdown(one->socket);
}

static void patrol(void *context) {
    deadlines *all = context;
    os_mutex_lock(all->lock);
    while (!all->stop) {
        for (deadline *one = all->first; one; one = one->next)
            if (os_seconds() > one->expires)
                drop(one);
        os_condition_wait(all->stopping, all->lock, PATROL_NS);
    }
    os_mutex_unlock(all->lock);
}

deadlines *deadlines_start(double seconds, size_t most_waiting, sluice_error *error) {
    deadlines *all = malloc(sizeof *all);
    if (all)
        *all = (deadlines){seconds, most_waiting, .lock = os_mutex_new(), .stopping = os_condition_new()};
    if (!all || !all->lock || !all->stopping)
        (void)fail_memory(error);
    else if ((all->thread = os_thread_start(patrol, all, error)))
        return all;
    deadlines_stop(all);
    return NULL;
}

void deadlines_stop(deadlines *all) {
    if (!all)
        return;
    if (all->thread) {
        os_mutex_lock(all->lock);
        all->stop = true;
        os_condition_signal(all->stopping);
        os_mutex_unlock(all->lock);
        os_thread_join(all->thread);
    }
    os_condition_free(all->stopping);
    os_mutex_free(all->lock);
    free(all);
}

static void make_way(deadlines *all) {
    deadline *quietest = NULL;
    size_t waiting = 0;
    for (deadline *one = all->first; one; one = one->next) {
        if (one->is_dropped || one->expires == INFINITY)
            continue;
        waiting++;
        quietest = quietest && quietest->heard < one->heard ? quietest : one;
    }
    if (quietest && waiting >= all->most_waiting)
        drop(quietest);
}

deadline *deadline_add(deadlines *all, os_socket socket) {
    deadline *one = malloc(sizeof *one);
    if (!one)
        return NULL;
    os_mutex_lock(all->lock);
    make_way(all);
    *one = (deadline){all, all->first, .socket = socket};
    deadline_restart(one);
    all->first = one;
    os_mutex_unlock(all->lock);
    return one;
}

void deadline_remove(deadline *one) {
    if (!one)
        return;
    os_mutex_lock(one->all->lock);
    deadline **link = &one->all->first;
    while (*link != one)
        link = &(*link)->next;
    *link = one->next;
    os_mutex_unlock(one->all->lock);
    free(one);
}

void deadline_note_data(deadline *one) {
    one->heard = os_seconds();
}

void deadline_pause(deadline *one) {
    one->expires = INFINITY;
}

void deadline_restart(deadline *one) {
    deadline_note_data(one);
    one->expires = one->heard + one->all->seconds;
}
