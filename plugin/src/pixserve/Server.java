package pixserve;

import io.netty.bootstrap.ServerBootstrap;
import io.netty.channel.AdaptiveRecvByteBufAllocator;
import io.netty.channel.Channel;
import io.netty.channel.ChannelFuture;
import io.netty.channel.ChannelInitializer;
import io.netty.channel.ChannelOption;
import io.netty.channel.ChannelPipeline;
import io.netty.channel.EventLoopGroup;
import io.netty.handler.codec.http.HttpServerCodec;
import io.netty.handler.ssl.SslHandler;
import io.netty.handler.timeout.IdleStateHandler;
import java.io.File;
import java.io.IOException;
import java.security.GeneralSecurityException;
import java.util.concurrent.TimeUnit;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLEngine;
import org.apache.commons.cli.DefaultParser;
import org.apache.commons.io.FileUtils;
import org.pytorch.serve.ModelServer;
import org.pytorch.serve.ServerInitializer;
import org.pytorch.serve.metrics.MetricCache;
import org.pytorch.serve.servingsdk.impl.PluginsManager;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.Connector;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization;

/**
 * TorchServe as `pixserve serve` starts it: requests pass through a {@link Gate}, a fatal error
 * gives a non-zero status, and the server never outlives its launcher.
 */
public final class Server extends ModelServer {
    /** Longer than load balancers keep a connection, so that it is they who close it. */
    private static final int IDLE_SECONDS = 620;

    private static final int LONGEST_LINE = 8192;
    private static final int LONGEST_HEADERS = 32768;
    /** TorchServe reads 4 KiB at a time, and copies a large body over and over to join the pieces. */
    private static final int LARGEST_READ = 1 << 18;

    private final Launcher.Setup setup;
    private final SSLContext tls;

    private Server(Launcher.Setup setup) throws IOException, GeneralSecurityException {
        super(ConfigManager.getInstance());
        this.setup = setup;
        tls = setup.tlsCert == null ? null : Tls.context(setup.tlsCert, setup.tlsKey);
        if (setup.token != null) {
            Admission.requireToken(setup.token);
        }
    }

    public static void main(String[] words) {
        try {
            Launcher.Setup setup = Launcher.readSetup();
            new Thread(Server::endWithLauncher).start();
            ConfigManager.init(new ConfigManager.Arguments(
                    new DefaultParser().parse(ConfigManager.Arguments.getOptions(), words)));
            TokenAuthorization.init();
            PluginsManager.getInstance().initialize();
            MetricCache.init();
            new Server(setup).startAndWait();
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
        for (String folder : setup.folders) {
            try {
                Models.load(folder);
            } catch (Exception error) {
                throw new IOException("cannot register " + folder + ": " + error, error);
            }
        }
        acceptors.scheduleWithFixedDelay(Models::sweep, 1, 1, TimeUnit.SECONDS);
        // Not TorchServe's own listener: its SO_LINGER of 0 drops the end of a reply on closing.
        return new ServerBootstrap()
                .group(acceptors, workers)
                .channel(connector.getServerChannel())
                .option(ChannelOption.SO_BACKLOG, 1024)
                .childOption(ChannelOption.SO_KEEPALIVE, true)
                .childOption(ChannelOption.RCVBUF_ALLOCATOR, new AdaptiveRecvByteBufAllocator(512, 4096, LARGEST_READ))
                .childHandler(new ChannelInitializer<Channel>() {
                    @Override
                    protected void initChannel(Channel connection) {
                        new ServerInitializer(null, type).initChannel(connection);
                        guard(connection.pipeline());
                    }
                })
                .bind(connector.getSocketAddress())
                .sync()
                .channel()
                .closeFuture();
    }

    private void guard(ChannelPipeline pipeline) {
        pipeline.replace("http", "http", new HttpServerCodec(LONGEST_LINE, LONGEST_HEADERS, LARGEST_READ));
        pipeline.addAfter("http", "gate", new Gate());
        pipeline.addFirst(new IdleStateHandler(0, 0, IDLE_SECONDS));
        if (tls != null) {
            SSLEngine engine = tls.createSSLEngine();
            engine.setUseClientMode(false);
            engine.setEnabledProtocols(new String[] {"TLSv1.3", "TLSv1.2"});
            pipeline.addFirst(new SslHandler(engine));
        }
    }

    /** The launcher holds standard input open, so it ends even when the launcher is killed. */
    private static void endWithLauncher() {
        Launcher.answerCalls();
        ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly);
        FileUtils.deleteQuietly(new File(System.getProperty("pixserve.folder")));
        end(0);
    }

    private static void end(int status) {
        ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly);
        Runtime.getRuntime().halt(status);
    }
}
