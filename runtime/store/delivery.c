/* Handing a request's experts to the caller as they arrive.
 *
 * A slab's checksum is one serial hash, which takes longer than computing on the slab. So an eager consumer
 * gets the bytes at once, while the helpers hash them. A request ends only when all have passed. */
#include "runtime/store/state.h"

typedef struct {
    store *experts;
    const expert_consumer *consumer;
    expert_arrival group[MAX_ARRIVALS];
    size_t count;
    size_t checked; /* so many of the first have passed their checksums */
} delivery;

/* Adds whatever the consumer has not yet had of `present`. */
static void offer(delivery *work, uint32_t key, slab_span present) {
    slab_entry *slab = &work->experts->slabs[key];
    slab_span fresh = present & ~slab->consumed;
    slab->consumed |= fresh;
    if (fresh)
        work->group[work->count++] = (expert_arrival){slab->demand, key, slab->data, fresh};
}

static bool has_room(const delivery *work) {
    return work->count < work->consumer->group_size;
}

static void take_checked(delivery *work) {
    key_list *arrived = &work->experts->request.arrived;
    for (work->count = 0; has_room(work) && !key_list_done(arrived);) {
        uint32_t key = arrived->keys[arrived->next++];
        if (work->experts->slabs[key].consumed == SLAB_WHOLE)
            request_release(work->experts, key);
        else
            offer(work, key, SLAB_WHOLE);
    }
    work->checked = work->count;
}

static void take_unchecked(delivery *work) {
    const key_list *all = &work->experts->request.all;
    for (uint32_t i = 0; i < all->count && has_room(work); i++) {
        const slab_entry *slab = &work->experts->slabs[all->keys[i]];
        if (slab->wanted)
            offer(work, all->keys[i], slab->landed);
    }
}

static bool start_checks(store *self) {
    return self->transport->start_checks && self->transport->start_checks(self);
}

static void count_wait(const delivery *work, double start) {
    if (work->consumer->wait_seconds)
        *work->consumer->wait_seconds += os_seconds() - start;
}

static void finish_checks(const delivery *work) {
    double start = os_seconds();
    work->experts->transport->finish_checks(work->experts);
    count_wait(work, start);
}

static bool consume_group(const delivery *work, sluice_error *error) {
    store *self = work->experts;
    const expert_consumer *consumer = work->consumer;
    bool is_checking = consumer->is_eager && start_checks(self);
    os_mutex_unlock(self->lock);
    bool ok = consumer->consume(consumer->context, work->group, work->count, error);
    os_mutex_lock(self->lock);
    if (is_checking)
        finish_checks(work);
    for (size_t i = 0; ok && i < work->checked; i++)
        request_release(self, work->group[i].key);
    return ok;
}

static void sleep_for_a_read(const delivery *work) {
    double start = os_seconds();
    if (work->consumer->before_wait)
        work->consumer->before_wait(work->consumer->context);
    work->experts->transport->work(work->experts, LANE_CALLER, OS_FOREVER);
    count_wait(work, start);
}

static bool deliver_some(delivery *work, sluice_error *error) {
    store *self = work->experts;
    const layer_request *request = &self->request;
    if (!work->consumer->is_eager && start_checks(self))
        finish_checks(work);
    if (request->failed) {
        *error = request->failure;
        return false;
    }
    uint32_t taken = request->arrived.next;
    take_checked(work);
    if (work->consumer->is_eager)
        take_unchecked(work);
    if (work->count)
        return consume_group(work, error);
    if (request->arrived.next > taken)
        return true; /* slots were released, which may let more loads start */
    if (start_checks(self))
        finish_checks(work);
    else
        sleep_for_a_read(work);
    return true;
}

bool store_deliver(store *experts, const expert_consumer *consumer, sluice_error *error) {
    delivery work = {.experts = experts, .consumer = consumer};
    bool ok = true;
    os_mutex_lock(experts->lock);
    request_resume(experts);
    while (ok && experts->request.arrived.next < experts->request.expected) {
        ok = deliver_some(&work, error);
        if (ok)
            request_resume(experts);
    }
    unlock_and_notify(experts);
    return ok;
}
