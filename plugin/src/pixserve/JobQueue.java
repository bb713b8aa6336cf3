package pixserve;

import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingDeque;
import java.util.concurrent.TimeUnit;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.job.RestJob;
import org.pytorch.serve.util.messages.RequestInput;
import org.pytorch.serve.wlm.Model;

/** Takes the place of a model's queue in TorchServe, to follow the gRPC jobs that the gateway cannot see. */
final class JobQueue extends LinkedBlockingDeque<Job> {
    private static final long serialVersionUID = 1;

    static volatile boolean stopping;

    final Model model;
    final int limit;
    /** The gRPC jobs that wait here or are with a worker. */
    final Set<Job> unanswered = ConcurrentHashMap.newKeySet();

    JobQueue(Model model) {
        this.model = model;
        limit = model.getJobQueueRemainingCapacity();
    }

    @Override
    public int remainingCapacity() {
        return Math.max(0, limit - size());
    }

    @Override
    public boolean offer(Job job) {
        if (job instanceof RestJob) { // the gateway has its own limit
            return super.offer(job);
        }
        return !stopping && remainingCapacity() > 0 && super.offer(new GrpcJob(job));
    }

    @Override
    public Job poll(long timeout, TimeUnit unit) throws InterruptedException {
        try {
            return super.poll(timeout, unit);
        } catch (InterruptedException workerDied) {
            if (timeout == Long.MAX_VALUE) {
                throw workerDied;
            }
            // It was filling a batch, which TorchServe would forget. One that it has sent, it fails.
            Thread.currentThread().interrupt();
            return null;
        }
    }

    /** Tells the gateway how the job ended, for its log and metrics. */
    private final class GrpcJob extends Job {
        private final Job job;

        GrpcJob(Job job) {
            super(job.getModelName(), job.getModelVersion(), job.getCmd(), job.getPayload());
            this.job = job;
            unanswered.add(this);
        }

        @Override
        public void response(byte[] body, CharSequence type, int status, String phrase, Map<String, String> headers) {
            job.response(body, type, status, phrase, headers);
            if (headers == null || !"true".equals(headers.get(RequestInput.TS_STREAM_NEXT))) {
                settle(status, body.length, headers == null ? Map.of() : headers);
            }
        }

        @Override
        public void sendError(int status, String message) {
            String[] parts = String.valueOf(message).split("\0", 2); // our workers add their account
            job.sendError(status, parts[0]);
            settle(status, 0, parts.length > 1 ? Map.of("pixserve-account", parts[1]) : Map.of());
        }

        private void settle(int status, int bytes, Map<String, String> headers) {
            unanswered.remove(this);
            Link.send(Map.of("grpc", getModelName(), "status", status, "bytes", bytes, "headers", headers,
                    "milliseconds", (System.nanoTime() - getBegin()) / 1e6));
        }

        @Override
        public boolean isOpen() {
            return job.isOpen();
        }

        @Override
        public void setScheduled() {
            job.setScheduled();
        }
    }
}
