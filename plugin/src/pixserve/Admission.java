package pixserve;

import static pixserve.Refusal.Type.ModelUnavailable;
import static pixserve.Refusal.Type.Overloaded;
import static pixserve.Refusal.Type.TooLarge;
import static pixserve.Refusal.Type.Unauthorized;

import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.pytorch.serve.util.ConfigManager;

/** Who and how much is let in: the token, the memory that bodies may take, and stopping. */
final class Admission {
    static final Health.Verdict STOPPING =
            new Health.Verdict(Health.State.Stopping, "The server is stopping. Send the request to another.");

    private static final long BUDGET = Math.min(512L << 20, Runtime.getRuntime().maxMemory() / 4);
    private static final int LAST_WORDS_SECONDS = 2;

    /** Accepted requests that are not yet answered, with their bodies' sizes. */
    private static final Map<Exchange, Long> accepted = new HashMap<>();

    private static long held;
    private static volatile boolean stopping;
    private static byte[] token;

    private Admission() {}

    static void requireToken(String secret) {
        token = secret.getBytes(StandardCharsets.UTF_8);
    }

    static boolean hasToken() {
        return token != null;
    }

    static void checkToken(String header) throws Refusal {
        if (token == null) {
            return;
        }
        if (header == null || !header.regionMatches(true, 0, "Bearer ", 0, 7)) {
            throw Unauthorized.because("This server needs its token. Send `Authorization: Bearer TOKEN`.");
        }
        // Its time depends on the length of the first argument alone.
        if (!MessageDigest.isEqual(header.substring(7).trim().getBytes(StandardCharsets.UTF_8), token)) {
            throw Unauthorized.because("The token is wrong. Send the one that the server was started with.");
        }
    }

    /** Accepts a request with a body of this size, or lets an accepted one grow to it. */
    static synchronized void reserve(Exchange exchange, long size) throws Refusal {
        Long before = accepted.get(exchange);
        if (before == null && stopping) {
            throw ModelUnavailable.because(STOPPING.cause);
        }
        int limit = ConfigManager.getInstance().getMaxRequestSize();
        if (size > limit) {
            throw TooLarge.because(String.format(Locale.ROOT, "The request is over this server's limit of"
                    + " %,d bytes. Send the image as JPEG, or raise the setting `max_bytes`.", limit));
        }
        long others = held - (before == null ? 0 : before);
        if (others > 0 && others + size > BUDGET) {
            throw Overloaded.because("The server is overloaded: the requests that it has accepted fill"
                    + " the " + (BUDGET >> 20) + " MiB set aside for them. Try again shortly.");
        }
        held = others + size;
        accepted.put(exchange, size);
    }

    static synchronized void release(Exchange exchange) {
        Long size = accepted.remove(exchange);
        held -= size == null ? 0 : size;
    }

    static boolean isStopping() {
        return stopping;
    }

    /** Refuses new requests and waits for the accepted ones. Returns how many it had to cut off. */
    static int drain(int seconds) throws InterruptedException {
        synchronized (Admission.class) {
            stopping = true;
        }
        awaitQuiet(seconds);
        List<Exchange> late = unanswered();
        Refusal refusal = ModelUnavailable.because(
                "The server stopped before it could answer. Send the request again, or raise `--drain-seconds`.");
        late.forEach(exchange -> exchange.gate.cutOff(exchange, refusal));
        Models.failAll(refusal);
        awaitQuiet(LAST_WORDS_SECONDS);
        return late.size();
    }

    private static void awaitQuiet(int seconds) throws InterruptedException {
        long deadline = System.nanoTime() + TimeUnit.SECONDS.toNanos(seconds);
        while (!(unanswered().isEmpty() && Models.areIdle()) && System.nanoTime() < deadline) {
            Thread.sleep(10);
        }
    }

    private static synchronized List<Exchange> unanswered() {
        return new ArrayList<>(accepted.keySet());
    }
}
