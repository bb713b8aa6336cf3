package pixserve;

import com.google.gson.Gson;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import org.pytorch.serve.servingsdk.http.Response;

/** Writes the answers of the plugin's endpoints. */
final class Reply {
    private Reply() {}

    static void json(Response response, int status, Object content) throws IOException {
        write(response, status, "application/json", new Gson().toJson(content).getBytes(StandardCharsets.UTF_8));
    }

    static void write(Response response, int status, String contentType, byte[] body) throws IOException {
        response.setStatus(status);
        response.setHeader("Content-Type", contentType);
        response.setHeader("Cache-Control", "no-cache");
        response.setHeader("X-Content-Type-Options", "nosniff");
        response.getOutputStream().write(body);
    }
}
