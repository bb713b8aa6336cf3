package pixserve;

import com.google.gson.Gson;
import com.google.gson.JsonObject;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import org.pytorch.serve.wlm.WorkerThread;

/**
 * The link to pixserve/server/frontend.py: a line of JSON a message, in on standard input and out
 * on standard error. Unlike a port, an argument or a file, no other process can get at it.
 */
final class Launcher {
    /** The first message. */
    static final class Setup {
        List<String> folders;
        String token;
        String tlsCert;
        String tlsKey;
    }

    private static final class Call {
        int id;
        String action;
        String subject;
    }

    private static final Gson JSON = new Gson();
    private static final BufferedReader IN =
            new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    private static final PrintStream OUT =
            new PrintStream(new FileOutputStream(FileDescriptor.err), true, StandardCharsets.UTF_8);

    private Launcher() {}

    static Setup readSetup() throws IOException {
        System.setErr(System.out);
        return JSON.fromJson(IN.readLine(), Setup.class);
    }

    /** Returns when the launcher has ended, however it did. */
    static void answerCalls() {
        try {
            for (String line = IN.readLine(); line != null; line = IN.readLine()) {
                Call call = JSON.fromJson(line, Call.class);
                new Thread(() -> answer(call)).start();
            }
        } catch (IOException closed) {
            // It means the same as the end of the stream.
        }
    }

    private static void answer(Call call) {
        try {
            send(Map.of("id", call.id, "result", perform(call.action, call.subject)));
        } catch (Exception error) {
            send(Map.of("id", call.id, "error", error.toString()));
        }
    }

    private static Object perform(String action, String subject) throws Exception {
        switch (action) {
            case "health":
                return Models.health(subject);
            case "pids":
                return Health.workersOf(Models.named(subject).model).stream()
                        .map(WorkerThread::getLifeCycle)
                        .map(life -> life.getProcess())
                        .filter(process -> process != null && process.isAlive())
                        .map(Process::pid)
                        .collect(Collectors.toList());
            case "drain":
                return Admission.drain(Integer.parseInt(subject));
            case "load":
                Models.load(subject);
                return true;
            case "promote":
                Models.promote(subject);
                return true;
            case "retire":
                Models.retire(subject);
                return true;
            default:
                throw new IllegalArgumentException(action);
        }
    }

    static void logRequest(
            String client, String method, String path, int status, long bytes, long nanoseconds, JsonObject error) {
        String type = StockErrors.textOf(error, "type");
        String message = StockErrors.textOf(error, "message");
        send(Map.of("request", List.of(client, method, path, status, bytes, nanoseconds / 1e6, type, message)));
    }

    private static void send(Map<String, Object> message) {
        OUT.print(JSON.toJson(message) + "\n");
    }
}
