package pixserve;

import com.google.gson.Gson;
import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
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

/** Under plain TorchServe, serves the playground and the OpenAPI description from the jar. */
public abstract class Pages extends ModelServerEndpoint {
    private static final Pattern FILE = Pattern.compile("/(?:ui/[\\w-]+|openapi)\\.(\\w+)");
    private static final Map<String, String> TYPES = Map.of(
            "html", "text/html; charset=utf-8",
            "js", "text/javascript; charset=utf-8",
            "css", "text/css; charset=utf-8",
            "svg", "image/svg+xml",
            "json", "application/json");
    private static final String POLICY =
            "default-src 'self'; img-src 'self' blob: data:; media-src blob:; frame-ancestors 'none'";

    @Endpoint(urlPattern = "ui", endpointType = EndpointTypes.INFERENCE, description = "The playground")
    public static final class Playground extends Pages {}

    @Endpoint(urlPattern = "openapi.json", endpointType = EndpointTypes.INFERENCE, description = "The API")
    public static final class Description extends Pages {}

    @Override
    public void doGet(Request request, Response response, Context context) throws IOException {
        String path = request.getRequestURI().replaceFirst("/?(\\?.*)?$", "");
        if (path.equals("/ui/models")) {
            Object[] models = new TreeSet<>(ModelManager.getInstance().getDefaultModels().keySet())
                    .stream().map(name -> Map.of("name", name)).toArray();
            json(response, 200, Map.of("models", models));
            return;
        }
        Matcher name = FILE.matcher(path.equals("/ui") ? "/ui/index.html" : path);
        String type = name.matches() ? TYPES.get(name.group(1)) : null;
        try (InputStream file = type == null ? null : Pages.class.getResourceAsStream("pages" + name.group())) {
            if (file == null) {
                String message = "The playground has no such file. It is at /ui.";
                json(response, 404, Map.of("code", 404, "type", "NotFound", "message", message));
            } else {
                response.setHeader("Content-Security-Policy", POLICY);
                write(response, 200, type, file.readAllBytes());
            }
        }
    }

    static void json(Response response, int status, Object content) throws IOException {
        write(response, status, "application/json", new Gson().toJson(content).getBytes(StandardCharsets.UTF_8));
    }

    private static void write(Response response, int status, String contentType, byte[] body) throws IOException {
        response.setStatus(status);
        response.setHeader("Content-Type", contentType);
        response.setHeader("Cache-Control", "no-cache");
        response.setHeader("X-Content-Type-Options", "nosniff");
        response.getOutputStream().write(body);
    }
}
