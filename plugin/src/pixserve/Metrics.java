package pixserve;

import io.prometheus.client.Counter;
import io.prometheus.client.Gauge;
import io.prometheus.client.Histogram;
import java.util.List;
import java.util.function.DoubleSupplier;
import java.util.function.Supplier;
import org.pytorch.serve.metrics.MetricCache;
import org.pytorch.serve.util.ConfigManager;

/** What only the front end knows, for /metrics. */
final class Metrics {
    private static final Counter REFUSALS =
            Counter.build("PixserveRefusals", "Errors that the front end answered").labelNames("Type").register();
    private static final Gauge READY =
            Gauge.build("PixserveReadyWorkers", "Workers that have loaded").labelNames("ModelName").register();
    private static final Gauge QUEUED =
            Gauge.build("PixserveQueued", "Requests that wait for a worker").labelNames("ModelName").register();
    private static final Histogram SECONDS = Histogram.build("PixserveRequestSeconds", "From first to last byte")
            .labelNames("ModelName")
            .buckets(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
            .register();

    static {
        // A rate needs the zero before the first event.
        for (Refusal.Type type : Refusal.Type.values()) {
            REFUSALS.labels(type.name());
        }
    }

    private Metrics() {}

    static void watch(String name, Supplier<JobQueue> queue) {
        READY.setChild(reading(() -> queue.get().readyWorkers()), name);
        QUEUED.setChild(reading(() -> queue.get().size()), name);
        SECONDS.labels(name);
    }

    private static Gauge.Child reading(DoubleSupplier value) {
        return new Gauge.Child() {
            @Override
            public double get() {
                return value.getAsDouble();
            }
        };
    }

    static void countRefusal(Refusal refusal) {
        REFUSALS.labels(refusal.type.name()).inc();
    }

    static void timeRequest(String name, long nanoseconds) {
        SECONDS.labels(name).observe(nanoseconds / 1e9);
    }

    /** For a reply that TorchServe did not see. */
    static void countAsTorchServeDoes(int status) {
        String name = status < 400 ? "Requests2XX" : status < 500 ? "Requests4XX" : "Requests5XX";
        List<String> labels = List.of("Host", ConfigManager.getInstance().getHostName());
        MetricCache.getInstance().getMetricFrontend(name).addOrUpdate(labels, 1);
    }
}
