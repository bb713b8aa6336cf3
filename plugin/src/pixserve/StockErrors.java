package pixserve;

import static pixserve.Refusal.Type.BadRequest;
import static pixserve.Refusal.Type.InferenceError;
import static pixserve.Refusal.Type.NotFound;
import static pixserve.Refusal.Type.OutOfMemory;
import static pixserve.Refusal.Type.WorkerDied;

import com.google.gson.JsonObject;
import com.google.gson.JsonParseException;
import com.google.gson.JsonParser;
import io.netty.handler.codec.http.FullHttpResponse;
import java.nio.charset.StandardCharsets;

/** Rewrites TorchServe's own errors, which are named after Java classes and often mislead. */
final class StockErrors {
    private static final int LONGEST_ERROR = 1 << 16;

    private StockErrors() {}

    static FullHttpResponse translate(FullHttpResponse response, JobQueue queue) {
        JsonObject error = errorIn(response);
        Refusal refusal = error == null ? null : meaningOf(response.status().code(), error, queue);
        if (refusal == null) {
            return response;
        }
        response.release();
        Metrics.countRefusal(refusal);
        FullHttpResponse translated = refusal.reply().with("Connection", "close").forNetty();
        translated.headers().set("x-request-id", response.headers().getAll("x-request-id"));
        return translated;
    }

    /** The body of an error that has a type, whether TorchServe's or ours. */
    static JsonObject errorIn(FullHttpResponse response) {
        if (response.status().code() < 400) {
            return null;
        }
        var body = response.content();
        try {
            String text = body.readableBytes() > LONGEST_ERROR ? "" : body.toString(StandardCharsets.UTF_8);
            JsonObject error = JsonParser.parseString(text).getAsJsonObject();
            return textOf(error, "type").isEmpty() ? null : error;
        } catch (JsonParseException | IllegalStateException somethingElse) {
            return null;
        }
    }

    static String textOf(JsonObject error, String key) {
        return error != null && error.has(key) && error.get(key).isJsonPrimitive() ? error.get(key).getAsString() : "";
    }

    private static Refusal meaningOf(int status, JsonObject error, JobQueue queue) {
        String type = textOf(error, "type");
        String message = textOf(error, "message");
        if (type.equals("OutOfMemoryError")) {
            return OutOfMemory.because("The front end ran out of memory. Send less at once.");
        }
        if (!type.endsWith("Exception")) {
            return null;
        }
        if (type.equals("ServiceUnavailableException") && queue != null) {
            return queue.whyNoRoom();
        }
        if (type.equals("InternalServerException")) {
            return fromWorker(status, message);
        }
        if (status == 404) {
            return NotFound.because(message + ". Send images to /predictions/NAME.");
        }
        // All that TorchServe does before it queues a request is to take a form apart.
        return BadRequest.because("The multipart form is malformed. Check its boundary and its parts'"
                + " headers, or send the image alone as the body.");
    }

    private static Refusal fromWorker(int status, String message) {
        if (message.equals("Worker died.") || message.equals("Worker scaled down.")) {
            return WorkerDied.because("The worker ended while it held this request, and is being restarted."
                    + " Try again. If the same request ends it again, see the log: memory may have run out.");
        }
        if (status == 507) {
            return OutOfMemory.because("The worker ran out of memory (" + message + "). Send less at once.");
        }
        // Only another's handler raises. The status of its PredictionException is its own choice.
        return message.equals("Prediction failed")
                ? InferenceError.because("The model's handler raised an error. `--verbose` logs its traceback.")
                : null;
    }
}
