package pixserve;

import java.util.List;
import java.util.Map;
import org.pytorch.serve.job.RestJob;
import org.pytorch.serve.metrics.MetricCache;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.messages.RequestInput;
import org.pytorch.serve.util.messages.WorkerCommands;
import org.pytorch.serve.wlm.Model;

/** A request from the gateway. A worker gets it as if it had come to TorchServe's own port. */
final class GatewayJob extends RestJob {
    private GatewayJob(Model model, RequestInput input) {
        super(null, model.getModelName(), null, WorkerCommands.PREDICT, input);
    }

    static void submit(Model model, RequestInput input) {
        ConfigManager config = ConfigManager.getInstance();
        input.setClientExpireTS(model.getClientTimeoutInMills());
        if (model.isSequenceBatching() && input.getSequenceId().isEmpty()) {
            input.updateHeaders(config.getTsHeaderKeySequenceStart(), "true");
            input.updateHeaders(config.getTsHeaderKeySequenceId(), "ts-seq-" + input.getRequestId());
        }
        MetricCache.getInstance().getMetricFrontend("ts_inference_requests_total")
                .addOrUpdate(List.of(model.getModelName(), "default", config.getHostName()), 1);
        if (!model.addJob(new GatewayJob(model, input))) {
            Link.send(Map.of("id", input.getRequestId(), "full", true));
        }
    }

    @Override
    public void response(byte[] body, CharSequence type, int status, String phrase, Map<String, String> headers) {
        Models.reportRecovery();
        Link.send(Map.of("id", getJobId(), "status", status, "type", type == null ? "" : type.toString(),
                "headers", headers == null ? Map.of() : headers), body);
        // With no connection to write to, this only keeps TorchServe's latency metrics.
        super.response(new byte[0], null, 200, null, null);
    }

    @Override
    public void sendError(int status, String message) {
        Models.report(); // so that the gateway knows of a dead worker before it sends the next request
        Link.send(Map.of("id", getJobId(), "status", status, "error", String.valueOf(message)));
    }

    @Override
    public boolean isOpen() {
        return true;
    }
}
