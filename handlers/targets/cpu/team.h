/* Shares a call's tasks out among its threads.
 *
 * A thread gets the same run of tasks in every call, so it reads the rows that it wrote itself.
 * Rows from a core with another L3 cache take six times as long. A thread that has finished its own
 * run takes tasks from the far end of the others'.
 */

typedef struct {
    Team *team;
    i64 seat, task_count;
    i64 runs_done; /* its own comes first */
} Worker;

static __thread i64 usual_seat;

INLINE Worker join(Team *team, i64 task_count) {
    i64 seat = usual_seat % team->threads;
    while (__atomic_exchange_n(&team->seats[seat].is_taken, 1, __ATOMIC_RELAXED)) seat = (seat + 1) % team->threads;
    return (Worker){team, usual_seat = seat, task_count, 0};
}

INLINE i64 first_task(const Worker *worker, i64 seat) { return worker->task_count * seat / worker->team->threads; }

/* Negative once none is left. A seat counts those taken from its front, and above that from its end. */
static i64 take_task(Worker *worker) {
    for (; worker->runs_done < worker->team->threads; worker->runs_done++) {
        const i64 seat = (worker->seat + worker->runs_done) % worker->team->threads;
        const i64 first = first_task(worker, seat), end = first_task(worker, seat + 1);
        i64 *counts = &worker->team->seats[seat].counts, seen = __atomic_load_n(counts, __ATOMIC_RELAXED);
        if ((seen >> 32) + (uint32_t)seen >= end - first) continue;
        seen = __atomic_fetch_add(counts, worker->runs_done ? (i64)1 << 32 : 1, __ATOMIC_RELAXED);
        if ((seen >> 32) + (uint32_t)seen >= end - first) continue;
        return worker->runs_done ? end - 1 - (seen >> 32) : first + (uint32_t)seen;
    }
    return -1;
}

/* The task that is worth prefetching for, or `task_count`. */
INLINE i64 likely_next(const Worker *worker, i64 task) {
    if (worker->runs_done) return task ? task - 1 : worker->task_count;
    return task + 1 < first_task(worker, worker->seat + 1) ? task + 1 : worker->task_count;
}
