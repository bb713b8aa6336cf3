package pixserve;

import static pixserve.Refusal.Type.BadRequest;

import io.netty.buffer.ByteBuf;
import io.netty.channel.ChannelDuplexHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelPromise;
import io.netty.handler.codec.http.FullHttpResponse;
import io.netty.handler.codec.http.HttpContent;
import io.netty.handler.codec.http.HttpHeaderNames;
import io.netty.handler.codec.http.HttpObject;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.LastHttpContent;
import io.netty.handler.timeout.IdleStateEvent;
import io.netty.util.ReferenceCountUtil;
import java.net.InetSocketAddress;
import java.util.ArrayDeque;
import java.util.Queue;

/**
 * Stands between one connection and TorchServe, so that a request is judged before its body is
 * kept, and every reply is seen. It takes one request at a time, on the connection's own thread.
 */
final class Gate extends ChannelDuplexHandler {
    /** What a client sends before its last request is answered. */
    private final Queue<HttpObject> early = new ArrayDeque<>();

    private ChannelHandlerContext context;
    private Exchange exchange;
    private boolean taking;

    @Override
    public void handlerAdded(ChannelHandlerContext added) {
        context = added;
    }

    @Override
    public void channelRead(ChannelHandlerContext ignored, Object message) {
        early.add((HttpObject) message);
        proceed();
    }

    private void proceed() {
        if (taking) {
            return;
        }
        taking = true;
        try {
            while (!early.isEmpty() && (exchange == null || !exchange.received)) {
                take(early.remove());
            }
        } finally {
            taking = false;
        }
        context.channel().config().setAutoRead(early.isEmpty());
    }

    private void take(HttpObject part) {
        if (part instanceof HttpRequest) {
            InetSocketAddress client = (InetSocketAddress) context.channel().remoteAddress();
            exchange = new Exchange(this, (HttpRequest) part, client == null ? "-" : client.getHostString());
        }
        exchange.received = part instanceof LastHttpContent || part.decoderResult().isFailure();
        try {
            if (part.decoderResult().isFailure()) {
                throw BadRequest.because("This is not valid HTTP, or its URL or headers are too long."
                        + " Check the client, and that its URL starts with http://.");
            } else if (part instanceof HttpRequest) {
                begin((HttpRequest) part);
            } else if (exchange.passedOn) {
                passOn((HttpContent) part);
            }
        } catch (Refusal refusal) {
            refuse(refusal);
        } finally {
            ReferenceCountUtil.release(part);
        }
        moveOn();
    }

    private void begin(HttpRequest request) throws Refusal {
        boolean waitsToSend = HttpUtil.is100ContinueExpected(request);
        Reply reply = Routes.follow(exchange);
        if (reply != null) {
            exchange.keepAlive &= !waitsToSend;
            answer(reply);
            return;
        }
        long length = HttpUtil.getContentLength(request, 0L);
        if (length < 0) {
            throw BadRequest.because("Content-Length is negative. Give the body's size in bytes.");
        }
        Admission.reserve(exchange, length);
        if (exchange.queue != null) {
            exchange.queue.checkRoom();
        }
        HttpUtil.set100ContinueExpected(request, waitsToSend);
        exchange.passedOn = true;
        context.fireChannelRead(request);
    }

    private void passOn(HttpContent part) throws Refusal {
        ByteBuf bytes = part.content();
        exchange.bytesIn += bytes.readableBytes();
        if (exchange.bytesIn > HttpUtil.getContentLength(exchange.request, 0L)) {
            Admission.reserve(exchange, exchange.bytesIn);
        }
        // Of a heap buffer, as TLS gives, TorchServe would take the pool's whole array.
        context.fireChannelRead(bytes.isDirect()
                ? part.retain()
                : part.replace(context.alloc().directBuffer(bytes.readableBytes()).writeBytes(bytes)));
    }

    /** From any thread. */
    void cutOff(Exchange late, Refusal refusal) {
        context.executor().execute(() -> {
            if (exchange == late) {
                refuse(refusal);
            }
        });
    }

    /** The rest of the body is read and dropped: closing now would hide the reply from the client. */
    private void refuse(Refusal refusal) {
        if (exchange.status != 0) {
            context.close();
            return;
        }
        if (exchange.passedOn) {
            exchange.passedOn = false;
            context.pipeline().remove("aggregator");
        }
        exchange.keepAlive = false;
        Metrics.countRefusal(refusal);
        answer(refusal.reply());
    }

    private void answer(Reply reply) {
        Metrics.countAsTorchServeDoes(reply.status);
        send(reply.forNetty(), context.newPromise());
        context.flush();
    }

    @Override
    public void write(ChannelHandlerContext ignored, Object part, ChannelPromise promise) {
        boolean isHead = part instanceof HttpResponse;
        if (exchange == null || !exchange.passedOn || isHead && exchange.status != 0) {
            // Too late: the request was cut off, or its worker died in the middle of the reply.
            ReferenceCountUtil.release(part);
            promise.trySuccess();
        } else if (isHead && ((HttpResponse) part).status().code() == 100) {
            context.write(part, promise);
        } else if (part instanceof FullHttpResponse) {
            send(StockErrors.translate((FullHttpResponse) part, exchange.queue), promise.unvoid());
        } else {
            send(part, promise.unvoid());
        }
    }

    private void send(Object part, ChannelPromise promise) {
        Exchange answered = exchange;
        if (part instanceof FullHttpResponse) {
            part = answered.noteError((FullHttpResponse) part);
        }
        if (part instanceof HttpResponse) {
            HttpResponse head = (HttpResponse) part;
            answered.status = head.status().code();
            answered.keepAlive &= HttpUtil.isKeepAlive(head) && !Admission.isStopping();
            head.headers().set(HttpHeaderNames.CONNECTION, answered.keepAlive ? "keep-alive" : "close");
        }
        if (part instanceof HttpContent) {
            answered.bytesOut += ((HttpContent) part).content().readableBytes();
        }
        if (part instanceof LastHttpContent) {
            promise.addListener(written -> {
                answered.keepAlive &= written.isSuccess();
                answered.finish(written.isSuccess());
                moveOn();
                proceed();
            });
        }
        context.write(part, promise);
    }

    private void moveOn() {
        if (exchange != null && exchange.received && exchange.finished) {
            if (exchange.keepAlive) {
                exchange = null;
            } else {
                context.close();
            }
        }
    }

    @Override
    public void userEventTriggered(ChannelHandlerContext ignored, Object event) {
        if (!(event instanceof IdleStateEvent)) {
            context.fireUserEventTriggered(event);
        } else if (exchange == null) {
            context.close();
        } else if (!exchange.received) {
            exchange.received = true;
            refuse(BadRequest.because("The body stopped arriving. Check Content-Length, and send it again."));
        }
    }

    @Override
    public void channelInactive(ChannelHandlerContext ignored) {
        early.forEach(ReferenceCountUtil::release);
        early.clear();
        if (exchange != null) {
            if (exchange.queue != null) {
                exchange.queue.dropAbandoned();
            }
            exchange.finish(false);
        }
        context.fireChannelInactive();
    }

    /** A reset or a failed handshake. There is nobody to tell. */
    @Override
    public void exceptionCaught(ChannelHandlerContext ignored, Throwable error) {
        context.close();
    }
}
