package pixserve;

import com.google.gson.Gson;
import io.prometheus.client.CollectorRegistry;
import io.prometheus.client.exporter.common.TextFormat;
import java.io.BufferedInputStream;
import java.io.BufferedOutputStream;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.FileDescriptor;
import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import org.pytorch.serve.util.messages.InputParameter;
import org.pytorch.serve.util.messages.RequestInput;

/**
 * The link to the gateway, whose end and description are in pixserve/serving/torchserve/link.py. It
 * is a socket on standard input, so unlike a port it is out of every other process's reach.
 */
final class Link {
    private static final class Call {
        String id;
        String action;
        String folder;
        String token;
        Map<String, String> headers;
        /** Each one's name and content type. */
        List<String[]> parts;
    }

    private static final Gson JSON = new Gson();
    private static final DataInputStream IN =
            new DataInputStream(new BufferedInputStream(new FileInputStream(FileDescriptor.in), 1 << 16));
    private static final DataOutputStream OUT =
            new DataOutputStream(new BufferedOutputStream(new FileOutputStream(FileDescriptor.in), 1 << 16));

    private Link() {}

    /** Throws once the gateway has ended, however it did. */
    static void serve() throws IOException {
        while (true) {
            Call call = JSON.fromJson(new String(readBlock(), StandardCharsets.UTF_8), Call.class);
            if (!call.action.equals("predict")) {
                new Thread(() -> answer(call)).start();
                continue;
            }
            RequestInput input = new RequestInput(call.id);
            call.headers.forEach(input::updateHeaders);
            for (String[] part : call.parts) {
                input.addParameter(new InputParameter(part[0], readBlock(), part[1]));
            }
            GatewayJob.submit(Models.queueOf(call.folder).model, input);
        }
    }

    private static void answer(Call call) {
        try {
            StringWriter result = new StringWriter();
            switch (call.action) {
                case "load": Models.load(call.folder); break;
                case "promote": Models.promote(call.folder); break;
                case "retire": Models.retire(call.folder); break;
                case "guard": Server.guard(call.token); break;
                case "drain": JobQueue.stopping = true; break;
                case "metrics": TextFormat.write004(result, CollectorRegistry.defaultRegistry.metricFamilySamples()); break;
                default: throw new IllegalArgumentException(call.action);
            }
            Models.report();
            send(Map.of("id", call.id), result.toString().getBytes(StandardCharsets.UTF_8));
        } catch (Exception error) {
            send(Map.of("id", call.id, "error", error.toString()));
        }
    }

    static void send(Map<String, ?> head) {
        send(head, new byte[0]);
    }

    static synchronized void send(Map<String, ?> head, byte[] body) {
        try {
            for (byte[] block : List.of(JSON.toJson(head).getBytes(StandardCharsets.UTF_8), body)) {
                OUT.writeInt(block.length);
                OUT.write(block);
            }
            OUT.flush();
        } catch (IOException gatewayEnded) {
            // The reading thread finds that out too, and ends the server.
        }
    }

    private static byte[] readBlock() throws IOException {
        byte[] block = new byte[IN.readInt()];
        IN.readFully(block);
        return block;
    }
}
