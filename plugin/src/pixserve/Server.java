package pixserve;

import io.netty.channel.ChannelFuture;
import io.netty.channel.DefaultChannelPromise;
import io.netty.channel.EventLoopGroup;
import io.netty.channel.embedded.EmbeddedChannel;
import io.netty.util.concurrent.GlobalEventExecutor;
import java.io.File;
import java.io.IOException;
import java.lang.reflect.Field;
import java.security.GeneralSecurityException;
import java.time.Instant;
import java.util.Map;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import org.apache.commons.cli.DefaultParser;
import org.apache.commons.io.FileUtils;
import org.pytorch.serve.ModelServer;
import org.pytorch.serve.metrics.MetricCache;
import org.pytorch.serve.servingsdk.impl.PluginsManager;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.Connector;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization;

/**
 * TorchServe as `pixserve serve` starts it. It opens no inference port, because requests come from
 * the gateway over the {@link Link}. It never outlives the gateway.
 */
public final class Server extends ModelServer {
    private Server() {
        super(ConfigManager.getInstance());
    }

    public static void main(String[] words) {
        try {
            ConfigManager.init(new ConfigManager.Arguments(
                    new DefaultParser().parse(ConfigManager.Arguments.getOptions(), words)));
            TokenAuthorization.init();
            PluginsManager.getInstance().initialize();
            MetricCache.init();
            new Server().startAndWait();
        } catch (Throwable error) {
            System.out.println("ERROR " + error);
        }
        end(1);
    }

    @Override
    public ChannelFuture initializeServer(
            Connector connector, EventLoopGroup acceptors, EventLoopGroup workers, ConnectorType type)
            throws InterruptedException, IOException, GeneralSecurityException {
        if (type != ConnectorType.INFERENCE_CONNECTOR) {
            return super.initializeServer(connector, acceptors, workers, type);
        }
        new Thread(Server::serveGateway).start();
        Executors.newSingleThreadScheduledExecutor().scheduleWithFixedDelay(Models::report, 0, 100, TimeUnit.MILLISECONDS);
        // TorchServe runs until this completes, which it never does.
        return new DefaultChannelPromise(new EmbeddedChannel(), GlobalEventExecutor.INSTANCE);
    }

    /** Has TorchServe's own ports ask for our token. Unlike its own, this never expires or touches the disk. */
    static void guard(String token) throws ReflectiveOperationException {
        Map<String, Object> fields = Map.of("managementKey", token, "inferenceKey", token, "tokenAuthEnabled", true,
                "managementExpirationTimeMinutes", Instant.MAX, "inferenceExpirationTimeMinutes", Instant.MAX);
        for (String name : fields.keySet()) {
            Field field = TokenAuthorization.class.getDeclaredField(name);
            field.setAccessible(true);
            field.set(null, fields.get(name));
        }
    }

    private static void serveGateway() {
        try {
            Link.serve();
        } catch (IOException gatewayEnded) {
            ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly);
            FileUtils.deleteQuietly(new File(System.getProperty("pixserve.folder")));
        } catch (Throwable error) {
            System.out.println("ERROR " + error);
        }
        end(1);
    }

    private static void end(int status) {
        ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly);
        Runtime.getRuntime().halt(status);
    }
}
