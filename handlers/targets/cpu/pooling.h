/* Max pooling. A task is one row. */

EXPORT void NAME(pool)(Team *team) {
    const Pooling job = *(Pooling *)team->job;
    Worker worker = join(team, job.height);
    for (i64 y; (y = take_task(&worker)) >= 0;) {
        for (i64 row = job.rows[2 * y]; row < job.rows[2 * y + 1]; row++) {
            const float *in = window_row(job.window, row) + job.first;
            float *out = job.out + y * job.width * job.out_pitch;
            for (i64 x = 0; x < job.width; x++, out += job.out_pitch) {
                const i64 left = job.columns[2 * x], right = job.columns[2 * x + 1];
                for (i64 c = 0; c < job.out_pitch; c += LANES) {
                    vec most = row == job.rows[2 * y] ? AT(in + left * job.pitch + c) : AT(out + c);
                    for (i64 column = left; column < right; column++)
                        most = at_least(most, AT(in + column * job.pitch + c));
                    AT(out + c) = most;
                }
            }
        }
    }
}
