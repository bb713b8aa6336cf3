package pixserve;

import java.lang.reflect.Field;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentSkipListMap;
import java.util.concurrent.LinkedBlockingDeque;
import org.pytorch.serve.archive.model.ModelArchive;
import org.pytorch.serve.archive.model.ModelConfig;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.WorkerThread;

/**
 * Loads, promotes and retires the folders of the model store. A replacement is a further version
 * of its model, which gets no request until it is promoted.
 */
final class Models {
    private static final Map<String, JobQueue> byFolder = new ConcurrentHashMap<>();
    private static final Map<String, JobQueue> serving = new ConcurrentSkipListMap<>();

    private Models() {}

    static List<String> names() {
        return new ArrayList<>(serving.keySet());
    }

    static JobQueue named(String name) throws Refusal {
        JobQueue queue = serving.get(name);
        if (queue == null) {
            throw Refusal.Type.NotFound.because("There is no such model. This server has " + String.join(", ", names()) + ".");
        }
        return queue;
    }

    /** Starts its workers, and returns without waiting for them. */
    static void load(String folder) throws Exception {
        ModelManager manager = ModelManager.getInstance();
        ModelArchive archive = manager.registerModel(folder, folder);
        String name = archive.getModelName();
        Model model = manager.getModel(name, archive.getModelVersion());
        JobQueue queue = new JobQueue(model);
        queuesOf(model).put(Model.DEFAULT_DATA_QUEUE, queue);
        byFolder.put(folder, queue);
        if (serving.putIfAbsent(name, queue) == null) {
            Metrics.watch(name, () -> serving.get(name));
        }
        ModelConfig config = archive.getModelConfig();
        int workers = config == null ? 1 : Math.max(1, config.getMinWorkers());
        int most = config == null ? 1 : Math.max(workers, config.getMaxWorkers());
        manager.updateModel(name, model.getVersion(), workers, most, true, false);
    }

    @SuppressWarnings("unchecked")
    private static Map<String, LinkedBlockingDeque<Job>> queuesOf(Model model) throws ReflectiveOperationException {
        Field field = Model.class.getDeclaredField("jobsDb");
        field.setAccessible(true);
        return (Map<String, LinkedBlockingDeque<Job>>) field.get(model);
    }

    /** Healthy only once all its workers are. */
    static Health.Verdict health(String folder) {
        Model model = byFolder.get(folder).model;
        return Health.check(model, model.getMinWorkers());
    }

    static void promote(String folder) throws Exception {
        JobQueue next = byFolder.get(folder);
        String name = next.model.getModelName();
        ModelManager.getInstance().setDefaultVersion(name, next.model.getVersion());
        serving.put(name, next).handOver(next);
    }

    /** Once its workers have answered what they hold. */
    static void retire(String folder) throws InterruptedException {
        JobQueue queue = byFolder.get(folder);
        if (queue == null) {
            return;
        }
        do {
            Thread.sleep(200); // also for a request that looked this version up a moment ago
        } while (!queue.isIdle());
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
        byFolder.remove(folder);
    }

    static void sweep() {
        byFolder.values().forEach(JobQueue::sweep);
    }

    static void failAll(Refusal refusal) {
        byFolder.values().forEach(queue -> queue.failAll(refusal));
    }

    static boolean areIdle() {
        return byFolder.values().stream().allMatch(JobQueue::isIdle);
    }
}
