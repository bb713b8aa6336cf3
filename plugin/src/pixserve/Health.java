package pixserve;

import java.io.File;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.wlm.Model;
import org.pytorch.serve.wlm.ModelManager;
import org.pytorch.serve.wlm.WorkerState;
import org.pytorch.serve.wlm.WorkerThread;

/**
 * Works out whether every model can answer. A pixserve worker finishes loading only after its
 * warm-up image, and leaves a file with the cause if that failed: see handlers/worker/startup.py.
 */
final class Health {
    /** From best to worst. The names are what /ping shows. */
    enum State { Healthy, Loading, Restarting, Unhealthy }

    static final class Verdict {
        final State state;
        final String cause;

        Verdict(State state, String cause) {
            this.state = state;
            this.cause = cause;
        }
    }

    private static Set<String> neverRegistered;

    private Health() {}

    static synchronized Verdict check() {
        Map<String, Model> models = new TreeMap<>(ModelManager.getInstance().getDefaultModels());
        if (neverRegistered == null) {
            neverRegistered = archivesAskedFor();
        }
        List<Verdict> verdicts = new ArrayList<>();
        for (Model model : models.values()) {
            neverRegistered.remove(model.getModelUrl());
            verdicts.add(check(model, 1));
        }
        for (String archive : neverRegistered) {
            verdicts.add(unopened(archive));
        }
        if (verdicts.isEmpty()) {
            return new Verdict(State.Unhealthy, "No model is registered. Start with --models.");
        }
        Verdict worst = verdicts.get(0);
        for (Verdict verdict : verdicts) {
            worst = verdict.state.compareTo(worst.state) > 0 ? verdict : worst;
        }
        return worst;
    }

    /** Healthy with at least this many workers ready. */
    static Verdict check(Model model, int needed) {
        // TorchServe takes a zip that is cut off for one that is complete and has no manifest.
        boolean zipped = model.getModelUrl().endsWith(".mar");
        if (zipped && !new File(model.getModelDir(), "MAR-INF/MANIFEST.json").isFile()) {
            return unopened(model.getModelUrl());
        }
        List<WorkerThread> workers = workersOf(model);
        String subject = "The model " + model.getModelName();
        int ready = 0;
        boolean died = false;
        for (WorkerThread worker : workers) {
            WorkerState state = worker.getState();
            String failure = failureOf(model, worker.getPid());
            if (failure != null && !failure.isEmpty()) {
                return new Verdict(State.Unhealthy, failure);
            }
            if (failure != null && state == WorkerState.WORKER_MODEL_LOADED) {
                return new Verdict(State.Unhealthy, subject + " cannot serve, and the temp folder had no room"
                        + " for the cause. Make room there. A request to the model gets the cause.");
            }
            ready += state == WorkerState.WORKER_MODEL_LOADED ? 1 : 0;
            died |= state == WorkerState.WORKER_STOPPED || state == WorkerState.WORKER_ERROR;
        }
        if (ready >= needed) {
            return new Verdict(State.Healthy, "");
        }
        if (died) {
            return new Verdict(State.Restarting, subject + " lost its worker. The log says why.");
        }
        if (workers.isEmpty() && model.getMinWorkers() == 0) {
            return new Verdict(State.Unhealthy, subject + " has no workers. Set minWorkers to 1.");
        }
        return new Verdict(State.Loading, subject + " has not answered its warm-up image yet.");
    }

    static List<WorkerThread> workersOf(Model model) {
        // A copy, because TorchServe adds and removes workers meanwhile.
        List<WorkerThread> workers = new ArrayList<>(ModelManager.getInstance().getWorkers(model.getModelVersionName()));
        workers.removeIf(worker -> worker == null);
        return workers;
    }

    private static Verdict unopened(String archive) {
        return new Verdict(State.Unhealthy, "TorchServe could not open " + archive
                + ". Check that it is in the model store and whole, or build it again.");
    }

    private static String failureOf(Model model, int workerPid) {
        String name = ".pixserve-" + ProcessHandle.current().pid() + "-" + workerPid + ".failed";
        File folder = model.getModelDir();
        if (!Files.isWritable(folder.toPath())) {
            String temp = System.getenv("TEMP");
            folder = new File(temp == null || temp.isEmpty() ? "/tmp" : temp);
        }
        try {
            byte[] cause = Files.readAllBytes(new File(folder, name).toPath());
            return new String(cause, StandardCharsets.UTF_8);
        } catch (IOException absent) {
            return null;
        }
    }

    /** TorchServe only logs a warning when one of these is missing or corrupt. */
    private static Set<String> archivesAskedFor() {
        ConfigManager config = ConfigManager.getInstance();
        String asked = config.getLoadModels() == null ? "" : config.getLoadModels();
        Set<String> archives = new TreeSet<>();
        if (asked.equalsIgnoreCase("all")) {
            String[] names = new File(config.getModelStore()).list();
            for (String name : names == null ? new String[0] : names) {
                if (name.endsWith(".mar") && !name.startsWith(".")) {
                    archives.add(name);
                }
            }
        } else if (!asked.isEmpty() && !asked.equalsIgnoreCase("standalone")) {
            for (String entry : asked.split(",")) {
                archives.add(entry.substring(entry.indexOf('=') + 1));
            }
        }
        return archives;
    }
}
