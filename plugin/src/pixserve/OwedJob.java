package pixserve;

import java.util.Map;
import java.util.Set;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.job.RestJob;
import org.pytorch.serve.util.messages.RequestInput;

/** One of TorchServe's jobs, which stays in a set until it is answered, and is answered once. */
final class OwedJob extends Job {
    final Job job;

    private final Set<OwedJob> owed;

    OwedJob(Job job, Set<OwedJob> owed) {
        super(job.getModelName(), job.getModelVersion(), job.getCmd(), job.getPayload());
        this.job = job;
        this.owed = owed;
    }

    @Override
    public synchronized void response(
            byte[] body, CharSequence contentType, int status, String phrase, Map<String, String> headers) {
        if (!owed.contains(this)) {
            return;
        }
        job.response(body, contentType, status, phrase, headers);
        if (headers == null || !"true".equals(headers.get(RequestInput.TS_STREAM_NEXT))) {
            settle(status, body.length);
        }
    }

    @Override
    public synchronized void sendError(int status, String message) {
        if (owed.contains(this)) {
            job.sendError(status, message);
            settle(status, 0);
        }
    }

    void fail(Refusal refusal) {
        Reply reply = refusal.reply();
        if (job instanceof RestJob) {
            response(reply.body, null, reply.status, null, reply.headers);
        } else {
            sendError(reply.status, refusal.getMessage());
        }
    }

    /** A request over HTTP is logged by its {@link Exchange}. */
    private void settle(int status, int bytes) {
        if (!(job instanceof RestJob)) {
            long spent = System.nanoTime() - job.getBegin();
            Launcher.logRequest("127.0.0.1", "gRPC", "/predictions/" + getModelName(), status, bytes, spent, null);
        }
        owed.remove(this);
    }

    boolean isAbandoned() {
        return job instanceof RestJob && !job.isOpen();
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
