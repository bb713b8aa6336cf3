package pixserve;

import com.google.gson.JsonObject;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import org.pytorch.serve.servingsdk.Context;
import org.pytorch.serve.servingsdk.ModelServerEndpoint;
import org.pytorch.serve.servingsdk.annotations.Endpoint;
import org.pytorch.serve.servingsdk.annotations.helpers.EndpointTypes;
import org.pytorch.serve.servingsdk.http.Request;
import org.pytorch.serve.servingsdk.http.Response;

/** Replaces the stock /ping, which answers 200 whatever state the models are in. */
@Endpoint(
        urlPattern = "ping",
        endpointType = EndpointTypes.INFERENCE,
        description = "200 once every model has answered a warm-up image, else 503 with the cause")
public final class Ping extends ModelServerEndpoint {
    private final Health health = new Health();

    @Override
    public void doGet(Request request, Response response, Context context) throws IOException {
        Health.Verdict verdict = health.check();
        boolean healthy = verdict.state == Health.State.Healthy;
        JsonObject body = healthy ? new JsonObject() : Errors.json(503, "ModelUnavailable", verdict.cause);
        body.addProperty("status", verdict.state.name());
        response.setStatus(healthy ? 200 : 503);
        response.setContentType("application/json");
        response.getOutputStream().write(body.toString().getBytes(StandardCharsets.UTF_8));
    }

    @Override
    public void doPost(Request request, Response response, Context context) throws IOException {
        doGet(request, response, context);
    }
}
