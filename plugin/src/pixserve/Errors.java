package pixserve;

import com.google.gson.JsonObject;

/** The same error body that the handler sends. */
final class Errors {
    private Errors() {}

    static JsonObject json(int code, String type, String message) {
        JsonObject body = new JsonObject();
        body.addProperty("code", code);
        body.addProperty("type", type);
        body.addProperty("message", message);
        return body;
    }
}
