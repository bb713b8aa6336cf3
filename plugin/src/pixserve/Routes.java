package pixserve;

import static pixserve.Refusal.Type.BadRequest;
import static pixserve.Refusal.Type.NotFound;

import io.netty.handler.codec.http.HttpHeaderNames;
import io.netty.handler.codec.http.HttpHeaderValues;
import io.netty.handler.codec.http.HttpHeaders;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.QueryStringDecoder;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Decides from a request's head alone whether to answer it, refuse it or pass it to TorchServe. */
final class Routes {
    private static final String READ = "GET, HEAD";
    private static final String SEND = "POST, PUT";
    private static final String NAME = "([^/:]+)";
    private static final String V1 = "/v1/models/" + NAME + "(?:/versions/[^/:]+)?";
    private static final String V2 = "/v2/models/" + NAME + "(?:/versions/[^/:]+)?";
    private static final String ROUTE_HEADER = "Pixserve-Route";
    private static final String AVAILABLE = "{\"model_version_status\":[{\"version\":\"1\","
            + "\"state\":\"AVAILABLE\",\"status\":{\"error_code\":\"OK\",\"error_message\":\"\"}}]}";
    private static final String SERVER =
            "{\"name\":\"pixserve\",\"version\":\"2\",\"extensions\":[\"binary_tensor_data\"]}";

    /** Gives a reply, or null once the request is fit for TorchServe. */
    private interface Action {
        Reply run(Exchange exchange, Matcher path) throws Refusal;
    }

    private static final class Route {
        final Pattern path;
        final String methods;
        final Action action;

        Route(String path, String methods, Action action) {
            this.path = Pattern.compile(path);
            this.methods = methods;
            this.action = action;
        }
    }

    private static final List<Route> OPEN = List.of(
            new Route("/ping", READ + ", POST", (e, path) -> health().reply()),
            new Route("/v2/health/ready", READ, (e, path) -> health().reply()),
            new Route("/v2/health/live", READ, (e, path) -> Reply.object("live", true)),
            new Route("", READ, (e, path) -> new Reply(302, "text/plain", new byte[0]).with("Location", "ui/")),
            new Route("/ui(/(?!models$).*)?|/openapi\\.json", READ, (e, path) -> Pages.file(path.group())));

    private static final List<Route> GUARDED = List.of(
            new Route("/predictions/" + NAME, SEND, (e, path) -> predict(e, path.group(1), null)),
            new Route("/invocations", SEND, (e, path) -> invoke(e)),
            new Route("/models/" + NAME + "/invoke", SEND, (e, path) -> pass(e, path.group(1))),
            new Route(V1 + ":predict", SEND, (e, path) -> predict(e, path.group(1), "tf")),
            new Route(V1 + "/metadata", READ, (e, path) -> predict(e, path.group(1), "tf-metadata")),
            new Route(V1, READ, (e, path) -> ifReady(path.group(1), Reply.json(200, AVAILABLE))),
            new Route(V2 + "/infer", SEND, (e, path) -> predict(e, path.group(1), "oip")),
            new Route(V2, READ, (e, path) -> predict(e, path.group(1), "oip-metadata")),
            new Route(V2 + "/ready", READ, (e, path) -> ifReady(path.group(1), Reply.object("ready", true))),
            new Route("/v2", READ, (e, path) -> Reply.json(200, SERVER)),
            new Route("/ui/models", READ, (e, path) -> Pages.models()),
            // TorchServe's own, for archives with a handler of their own.
            new Route("/(?:predictions|explanations)/" + NAME + "(/.+)?", SEND, (e, path) -> pass(e, path.group(1))),
            new Route("/v1/models/" + NAME + ":explain", SEND, (e, path) -> pass(e, path.group(1))),
            new Route("/v2/models/" + NAME + "/explain", SEND, (e, path) -> pass(e, path.group(1))),
            new Route("/" + NAME + "(/[^/]+)?/predict", SEND, (e, path) -> pass(e, path.group(1))),
            new Route("/api-description", READ, (e, path) -> null));

    private Routes() {}

    static Reply follow(Exchange exchange) throws Refusal {
        HttpRequest request = exchange.request;
        String path;
        try {
            QueryStringDecoder target = new QueryStringDecoder(request.uri());
            target.parameters();
            path = target.path().replaceFirst("/$", "");
        } catch (IllegalArgumentException malformed) {
            throw BadRequest.because("The URL has a stray %. Write it as %25.");
        }
        request.headers().remove(ROUTE_HEADER);
        for (List<Route> routes : List.of(OPEN, GUARDED)) {
            if (routes == GUARDED) {
                Admission.checkToken(request.headers().get(HttpHeaderNames.AUTHORIZATION));
            }
            for (Route route : routes) {
                Matcher match = route.path.matcher(path);
                if (!match.matches()) {
                    continue;
                }
                if (!List.of(route.methods.split(", ")).contains(request.method().name())) {
                    throw Refusal.wrongMethod(route.methods);
                }
                return route.action.run(exchange, match);
            }
        }
        throw NotFound.because("There is no such route. Send images to /predictions/NAME; "
                + "/openapi.json lists the rest.");
    }

    private static Health.Verdict health() {
        return Admission.isStopping() ? Admission.STOPPING : Health.check();
    }

    private static Reply ifReady(String name, Reply ready) throws Refusal {
        Health.Verdict verdict = Health.check(Models.named(name).model, 1);
        verdict = Admission.isStopping() ? Admission.STOPPING : verdict;
        return verdict.state == Health.State.Healthy ? ready : verdict.reply();
    }

    private static Reply invoke(Exchange exchange) throws Refusal {
        QueryStringDecoder target = new QueryStringDecoder(exchange.request.uri());
        List<String> names = target.parameters().getOrDefault("model_name", Models.names());
        if (names.size() != 1) {
            throw BadRequest.because("Name one model with ?model_name=NAME: " + String.join(", ", Models.names()) + ".");
        }
        pass(exchange, names.get(0));
        exchange.request.setUri("/models/" + names.get(0) + "/invoke?" + target.rawQuery());
        return null;
    }

    private static Reply predict(Exchange exchange, String name, String dialect) throws Refusal {
        pass(exchange, name);
        exchange.request.setUri("/predictions/" + name).setMethod(HttpMethod.POST);
        if (dialect != null) {
            exchange.request.headers().set(ROUTE_HEADER, dialect);
        }
        return null;
    }

    private static Reply pass(Exchange exchange, String name) throws Refusal {
        exchange.queue = Models.named(name);
        HttpHeaders headers = exchange.request.headers();
        if (Admission.hasToken()) {
            headers.remove(HttpHeaderNames.AUTHORIZATION);
        }
        // curl labels --data-binary as a form, and TorchServe would take the image apart.
        if (HttpHeaderValues.APPLICATION_X_WWW_FORM_URLENCODED.contentEqualsIgnoreCase(
                HttpUtil.getMimeType(exchange.request))) {
            headers.set(HttpHeaderNames.CONTENT_TYPE, HttpHeaderValues.APPLICATION_OCTET_STREAM);
        }
        return null;
    }
}
