package pixserve;

import java.io.IOException;
import java.util.Map;
import org.pytorch.serve.servingsdk.Context;
import org.pytorch.serve.servingsdk.ModelServerEndpoint;
import org.pytorch.serve.servingsdk.annotations.Endpoint;
import org.pytorch.serve.servingsdk.annotations.helpers.EndpointTypes;
import org.pytorch.serve.servingsdk.http.Request;
import org.pytorch.serve.servingsdk.http.Response;

/** Under plain TorchServe, replaces the stock /ping, which is 200 whatever state models are in. */
@Endpoint(
        urlPattern = "ping",
        endpointType = EndpointTypes.INFERENCE,
        description = "200 once every model has answered a warm-up image, else 503 with the cause")
public final class Ping extends ModelServerEndpoint {
    @Override
    public void doGet(Request request, Response response, Context context) throws IOException {
        Health.Verdict verdict = Health.check();
        if (verdict.state == Health.State.Healthy) {
            Pages.json(response, 200, Map.of("status", verdict.state));
        } else {
            Pages.json(response, 503, Map.of("code", 503, "type", "ModelUnavailable", "message", verdict.cause, "status", verdict.state));
        }
    }

    @Override
    public void doPost(Request request, Response response, Context context) throws IOException {
        doGet(request, response, context);
    }
}
