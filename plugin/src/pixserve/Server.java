package pixserve;

import io.netty.channel.Channel;
import io.netty.channel.ChannelFuture;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.channel.EventLoopGroup;
import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.security.GeneralSecurityException;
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
 * TorchServe as `pixserve serve` starts it: requests pass through {@link Intake}, a fatal error
 * gives a non-zero status, and the server never outlives its launcher.
 */
public final class Server extends ModelServer {
    private Server(ConfigManager config) {
        super(config);
    }

    public static void main(String[] words) {
        Thread watcher = new Thread(Server::endWithLauncher);
        watcher.setDaemon(true);
        watcher.start();
        try {
            ConfigManager.init(new ConfigManager.Arguments(
                    new DefaultParser().parse(ConfigManager.Arguments.getOptions(), words)));
            TokenAuthorization.init();
            PluginsManager.getInstance().initialize();
            MetricCache.init();
            new Server(ConfigManager.getInstance()).startAndWait();
        } catch (Throwable error) {
            System.out.println("ERROR " + error);
        }
        end(1);
    }

    @Override
    public ChannelFuture initializeServer(
            Connector connector, EventLoopGroup acceptors, EventLoopGroup workers, ConnectorType type)
            throws InterruptedException, IOException, GeneralSecurityException {
        ChannelFuture closed = super.initializeServer(connector, acceptors, workers, type);
        if (type == ConnectorType.INFERENCE_CONNECTOR) {
            closed.channel().pipeline().addFirst(new OnAccept());
        }
        return closed;
    }

    /** The launcher holds standard input open, so it ends even when the launcher is killed. */
    private static void endWithLauncher() {
        try {
            System.in.transferTo(OutputStream.nullOutputStream());
        } catch (IOException closed) {
            // Its end means the same as the end of the stream.
        }
        ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly);
        FileUtils.deleteQuietly(new File(System.getProperty("pixserve.folder")));
        end(0);
    }

    private static void end(int status) {
        ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly);
        Runtime.getRuntime().halt(status);
    }

    private static final class OnAccept extends ChannelInboundHandlerAdapter {
        @Override
        public void channelRead(ChannelHandlerContext context, Object connection) {
            ((Channel) connection).pipeline().addLast(new OnConnect());
            context.fireChannelRead(connection);
        }
    }

    /** TorchServe's own handlers are in place only once the connection is active. */
    private static final class OnConnect extends ChannelInboundHandlerAdapter {
        @Override
        public void channelActive(ChannelHandlerContext context) {
            Intake intake = new Intake(ConfigManager.getInstance().getMaxRequestSize());
            context.pipeline().replace("aggregator", "aggregator", intake);
            context.fireChannelActive();
            context.pipeline().remove(this);
        }
    }
}
