package pixserve;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.util.Map;
import java.util.TreeSet;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.pytorch.serve.servingsdk.Context;
import org.pytorch.serve.servingsdk.ModelServerEndpoint;
import org.pytorch.serve.servingsdk.annotations.Endpoint;
import org.pytorch.serve.servingsdk.annotations.helpers.EndpointTypes;
import org.pytorch.serve.servingsdk.http.Request;
import org.pytorch.serve.servingsdk.http.Response;
import org.pytorch.serve.wlm.ModelManager;

/** The playground and the OpenAPI description, which scripts/build-plugin packs into the jar. */
public abstract class Pages extends ModelServerEndpoint {
    private static final Pattern FILE = Pattern.compile("/(?:ui/[\\w-]+|openapi)\\.(\\w+)");
    private static final Map<String, String> TYPES = Map.of(
            "html", "text/html; charset=utf-8",
            "js", "text/javascript; charset=utf-8",
            "css", "text/css; charset=utf-8",
            "svg", "image/svg+xml",
            "json", "application/json");
    private static final String POLICY =
            "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'";

    @Endpoint(urlPattern = "ui", endpointType = EndpointTypes.INFERENCE, description = "The playground")
    public static final class Playground extends Pages {}

    @Endpoint(urlPattern = "openapi.json", endpointType = EndpointTypes.INFERENCE, description = "The API")
    public static final class Description extends Pages {}

    /** Under plain TorchServe. With our launcher, {@link Routes} calls the methods below. */
    @Override
    public void doGet(Request request, Response response, Context context) throws IOException {
        String path = request.getRequestURI().replaceFirst("/?(\\?.*)?$", "");
        try {
            (path.equals("/ui/models") ? models() : file(path)).writeTo(response);
        } catch (Refusal refusal) {
            refusal.reply().writeTo(response);
        }
    }

    static Reply file(String path) throws Refusal {
        Matcher name = FILE.matcher(path.equals("/ui") ? "/ui/index.html" : path);
        String type = name.matches() ? TYPES.get(name.group(1)) : null;
        try (InputStream file = type == null ? null : Pages.class.getResourceAsStream("pages" + name.group())) {
            if (file == null) {
                throw Refusal.Type.NotFound.because("The playground has no such file. It is at /ui.");
            }
            return new Reply(200, type, file.readAllBytes()).with("Content-Security-Policy", POLICY);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static Reply models() {
        JsonArray models = new JsonArray();
        for (String name : new TreeSet<>(ModelManager.getInstance().getDefaultModels().keySet())) {
            JsonObject model = new JsonObject();
            model.addProperty("name", name);
            models.add(model);
        }
        JsonObject body = new JsonObject();
        body.add("models", models);
        return Reply.json(200, body);
    }
}
