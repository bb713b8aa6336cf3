package pixserve;

import com.google.gson.JsonObject;

/** An error of the front end's own, with the body and the names of handlers/errors.py. */
final class Refusal extends Exception {
    private static final long serialVersionUID = 1;

    enum Type {
        BadRequest(400),
        Unauthorized(401),
        NotFound(404),
        MethodNotAllowed(405),
        TooLarge(413),
        InferenceError(500),
        ModelUnavailable(503),
        Overloaded(503),
        WorkerDied(503),
        OutOfMemory(507);

        final int status;

        Type(int status) {
            this.status = status;
        }

        Refusal because(String message) {
            return new Refusal(this, message);
        }
    }

    final Type type;
    private String allowed;

    private Refusal(Type type, String message) {
        super(message, null, false, false);
        this.type = type;
    }

    static Refusal wrongMethod(String allowed) {
        Refusal refusal = Type.MethodNotAllowed.because("This route takes only " + allowed + ".");
        refusal.allowed = allowed;
        return refusal;
    }

    JsonObject json() {
        JsonObject body = new JsonObject();
        body.addProperty("code", type.status);
        body.addProperty("type", type.name());
        body.addProperty("message", getMessage());
        return body;
    }

    Reply reply() {
        Reply reply = Reply.json(type.status, json());
        if (type == Type.Unauthorized) {
            reply.with("WWW-Authenticate", "Bearer");
        }
        if (type.status == 503) {
            reply.with("Retry-After", "1");
        }
        return allowed == null ? reply : reply.with("Allow", allowed);
    }
}
