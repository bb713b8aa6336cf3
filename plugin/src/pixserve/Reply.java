package pixserve;

import com.google.gson.JsonObject;
import io.netty.buffer.Unpooled;
import io.netty.handler.codec.http.DefaultFullHttpResponse;
import io.netty.handler.codec.http.FullHttpResponse;
import io.netty.handler.codec.http.HttpResponseStatus;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.HttpVersion;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.LinkedHashMap;
import java.util.Map;
import org.pytorch.serve.servingsdk.http.Response;

/** An answer of the plugin's own, for Netty or for TorchServe's endpoint interface. */
final class Reply {
    final int status;
    final byte[] body;
    final Map<String, String> headers = new LinkedHashMap<>();

    Reply(int status, String contentType, byte[] body) {
        this.status = status;
        this.body = body;
        with("Content-Type", contentType).with("Cache-Control", "no-cache");
        with("X-Content-Type-Options", "nosniff");
    }

    static Reply json(int status, Object json) {
        return new Reply(status, "application/json", json.toString().getBytes(StandardCharsets.UTF_8));
    }

    static Reply object(String key, boolean value) {
        JsonObject json = new JsonObject();
        json.addProperty(key, value);
        return json(200, json);
    }

    Reply with(String header, String value) {
        headers.put(header, value);
        return this;
    }

    FullHttpResponse forNetty() {
        FullHttpResponse response = new DefaultFullHttpResponse(
                HttpVersion.HTTP_1_1, HttpResponseStatus.valueOf(status), Unpooled.wrappedBuffer(body));
        headers.forEach(response.headers()::set);
        HttpUtil.setContentLength(response, body.length);
        return response;
    }

    void writeTo(Response response) throws IOException {
        response.setStatus(status);
        headers.forEach(response::setHeader);
        response.getOutputStream().write(body);
    }
}
