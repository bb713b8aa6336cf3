package pixserve;

import com.google.gson.JsonObject;
import io.netty.buffer.Unpooled;
import io.netty.handler.codec.http.FullHttpResponse;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpUtil;
import java.nio.charset.StandardCharsets;

/** One request and its reply, from the first byte to the line in the log. */
final class Exchange {
    static final int CLIENT_LEFT = 499;

    final Gate gate;
    final HttpRequest request;
    /** The model's, if the request is for one. */
    JobQueue queue;

    boolean keepAlive;
    /** Whether TorchServe is getting the body, and may reply. */
    boolean passedOn;
    boolean received;
    boolean finished;
    long bytesIn;
    long bytesOut;
    /** 0 until the reply starts. */
    int status;

    private final long start = System.nanoTime();
    private final String client;
    private final String method;
    private final String path;
    private JsonObject error;

    Exchange(Gate gate, HttpRequest request, String client) {
        this.gate = gate;
        this.request = request;
        this.client = client;
        keepAlive = HttpUtil.isKeepAlive(request);
        method = request.method().name();
        path = request.uri().split("[?#]", 2)[0];
    }

    /** Keeps it for the log. Clients of the /v1 and /v2 routes read its message from "error". */
    FullHttpResponse noteError(FullHttpResponse response) {
        error = StockErrors.errorIn(response);
        if (error == null || error.has("error") || !path.matches("/v[12](/.*)?")) {
            return response;
        }
        error.add("error", error.get("message"));
        FullHttpResponse longer = response.replace(Unpooled.copiedBuffer(error.toString(), StandardCharsets.UTF_8));
        response.release();
        HttpUtil.setContentLength(longer, longer.content().readableBytes());
        return longer;
    }

    void finish(boolean delivered) {
        if (finished) {
            return;
        }
        finished = true;
        long spent = System.nanoTime() - start;
        if (passedOn && queue != null) {
            Metrics.timeRequest(queue.model.getModelName(), spent);
        }
        Launcher.logRequest(client, method, path, delivered ? status : CLIENT_LEFT, bytesOut, spent, error);
        Admission.release(this);
    }
}
