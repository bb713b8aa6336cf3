package pixserve;

import java.lang.reflect.Field;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Collectors;
import org.pytorch.serve.archive.model.ModelArchive;
import org.pytorch.serve.archive.model.ModelConfig;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.WorkerState;
import org.pytorch.serve.wlm.WorkerThread;

/** Loads, promotes and retires the folders of the model store, and reports on their workers. */
final class Models {
    private static final Map<String, JobQueue> byFolder = new ConcurrentHashMap<>();
    private static Map<String, Map<String, Object>> reported = Map.of();
    private static volatile boolean unwell;

    private Models() {}

    static JobQueue queueOf(String folder) {
        return byFolder.get(folder);
    }

    /** Starts its workers, and returns without waiting for them. */
    @SuppressWarnings("unchecked")
    static void load(String folder) throws Exception {
        ModelManager manager = ModelManager.getInstance();
        ModelArchive archive = manager.registerModel(folder, folder);
        Model model = manager.getModel(archive.getModelName(), archive.getModelVersion());
        JobQueue queue = new JobQueue(model);
        Field queues = Model.class.getDeclaredField("jobsDb");
        queues.setAccessible(true);
        ((Map<String, Object>) queues.get(model)).put(Model.DEFAULT_DATA_QUEUE, queue);
        ModelConfig config = archive.getModelConfig();
        int workers = config == null ? 1 : Math.max(1, config.getMinWorkers());
        int most = config == null ? 1 : Math.max(workers, config.getMaxWorkers());
        manager.updateModel(model.getModelName(), model.getVersion(), workers, most, true, false);
        byFolder.put(folder, queue);
    }

    /** Makes it the version that gRPC and the management API mean by the model's name. */
    static void promote(String folder) throws Exception {
        Model model = queueOf(folder).model;
        ModelManager.getInstance().setDefaultVersion(model.getModelName(), model.getVersion());
    }

    /** Ends its workers, once they have answered their gRPC jobs. */
    static void retire(String folder) throws InterruptedException {
        JobQueue queue = queueOf(folder);
        do {
            Thread.sleep(200); // also for a job that looked this version up a moment ago
        } while (!queue.unanswered.isEmpty());
        byFolder.remove(folder);
        for (WorkerThread worker : Health.workersOf(queue.model)) {
            // TorchServe would run /bin/kill, which slim images lack.
            worker.shutdown();
            Process process = worker.getLifeCycle().getProcess();
            if (process != null) {
                process.descendants().forEach(ProcessHandle::destroyForcibly);
                process.destroyForcibly().waitFor();
            }
        }
        ModelManager.getInstance().unregisterModel(queue.model.getModelName(), queue.model.getVersion(), true);
    }

    /** Sends the gateway the state of every folder, if any has changed. */
    static synchronized void report() {
        Map<String, Map<String, Object>> states = new HashMap<>();
        byFolder.forEach((folder, queue) -> states.put(folder, stateOf(queue)));
        if (!states.equals(reported)) {
            Link.send(Map.of("folders", reported = states));
            unwell = states.values().stream().anyMatch(facts -> facts.get("state") != Health.State.Healthy);
        }
    }

    /** Whoever gets an answer from a restarted worker must then find /ping healthy. */
    static void reportRecovery() {
        if (unwell) {
            report();
        }
    }

    private static Map<String, Object> stateOf(JobQueue queue) {
        Model model = queue.model;
        List<WorkerThread> workers = Health.workersOf(model);
        Health.Verdict one = Health.check(model, 1);
        // Jobs wait through a restart, but not for a worker that TorchServe has given up on.
        boolean hasHope = workers.stream().anyMatch(w -> w.isHealthy() || w.getState() != WorkerState.WORKER_STOPPED);
        for (Job job; !hasHope && (job = queue.poll()) != null; ) {
            job.sendError(503, one.cause);
        }
        queue.unanswered.removeIf(job -> job.getPayload().getClientExpireTS() < System.currentTimeMillis());
        List<Long> pids = workers.stream()
                .filter(worker -> worker.getState() == WorkerState.WORKER_MODEL_LOADED)
                .map(worker -> (long) worker.getPid())
                .collect(Collectors.toList());
        boolean holdsJobs = model.isAsyncCommunication() || model.isSequenceBatching() || model.isUseJobTicket();
        return Map.of("state", one.state, "cause", one.cause, "state_of_all", Health.check(model, model.getMinWorkers()).state,
                "has_hope", hasHope, "pids", pids, "batch_size", model.getBatchSize(), "max_queue", queue.limit,
                "holds_jobs", holdsJobs, "timeout_ms", model.getClientTimeoutInMills(), "busy", !queue.unanswered.isEmpty());
    }
}
