package pixserve;

import static pixserve.Refusal.Type.ModelUnavailable;
import static pixserve.Refusal.Type.Overloaded;

import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingDeque;
import java.util.concurrent.TimeUnit;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.job.RestJob;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.WorkerState;

/** Takes the place of a model's queue in TorchServe, and sees that each job gets an answer. */
final class JobQueue extends LinkedBlockingDeque<Job> {
    private static final long serialVersionUID = 1;

    final Model model;

    private final int limit;
    /** Waiting, or with a worker. */
    private final Set<OwedJob> owed = ConcurrentHashMap.newKeySet();

    private volatile boolean hasLoaded;
    private JobQueue successor;

    JobQueue(Model model) {
        this.model = model;
        limit = model.getJobQueueRemainingCapacity();
    }

    void checkRoom() throws Refusal {
        if (!canServe() || remainingCapacity() == 0) {
            throw whyNoRoom();
        }
    }

    Refusal whyNoRoom() {
        return canServe()
                ? Overloaded.because("The server is overloaded: " + limit + " requests already wait for "
                        + model.getModelName() + ". Try again shortly, add workers, or raise `max_queue`.")
                : ModelUnavailable.because(Health.check(model, Integer.MAX_VALUE).cause);
    }

    /** Requests wait through a restart, but not for a worker that TorchServe has given up on. */
    private boolean canServe() {
        hasLoaded = hasLoaded || readyWorkers() > 0;
        return hasLoaded && Health.workersOf(model).stream()
                .anyMatch(worker -> worker.isHealthy() || worker.getState() != WorkerState.WORKER_STOPPED);
    }

    long readyWorkers() {
        return Health.workersOf(model).stream().filter(w -> w.getState() == WorkerState.WORKER_MODEL_LOADED).count();
    }

    @Override
    public int remainingCapacity() {
        return Math.max(0, limit - size());
    }

    @Override
    public synchronized boolean offer(Job job) {
        if (successor != null) {
            return successor.offer(job);
        }
        // Over HTTP, a request that was accepted before the stop may only now have arrived whole.
        if (remainingCapacity() == 0 || Admission.isStopping() && !(job instanceof RestJob)) {
            return false;
        }
        return owe(job);
    }

    private synchronized boolean owe(Job job) {
        OwedJob tracked = new OwedJob(job, owed);
        owed.add(tracked);
        return super.offer(tracked);
    }

    @Override
    public Job poll(long timeout, TimeUnit unit) throws InterruptedException {
        hasLoaded = true;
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

    /** Jobs that wait, and any that are still on their way here, go to the model's replacement. */
    synchronized void handOver(JobQueue next) {
        successor = next;
        for (Job job = poll(); job != null; job = poll()) {
            owed.remove(job);
            next.owe(((OwedJob) job).job);
        }
    }

    /** A client that has left needs no answer. */
    void dropAbandoned() {
        for (Job job : this) {
            if (((OwedJob) job).isAbandoned() && remove(job)) {
                owed.remove(job);
            }
        }
    }

    /** Answers the jobs that TorchServe never would. */
    void sweep() {
        dropAbandoned();
        if (!isEmpty() && !canServe()) {
            for (Job job = poll(); job != null; job = poll()) {
                ((OwedJob) job).fail(whyNoRoom());
            }
        }
        for (OwedJob job : owed) {
            if (job.getPayload().getClientExpireTS() < System.currentTimeMillis()) {
                job.fail(Overloaded.because("The request outlasted the archive's clientTimeoutInMills."));
            }
        }
    }

    void failAll(Refusal refusal) {
        clear();
        owed.forEach(job -> job.fail(refusal));
    }

    boolean isIdle() {
        return owed.stream().allMatch(OwedJob::isAbandoned);
    }
}
