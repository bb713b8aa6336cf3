package pixserve;

import io.netty.buffer.Unpooled;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelPipeline;
import io.netty.handler.codec.http.DefaultFullHttpResponse;
import io.netty.handler.codec.http.FullHttpMessage;
import io.netty.handler.codec.http.FullHttpRequest;
import io.netty.handler.codec.http.FullHttpResponse;
import io.netty.handler.codec.http.HttpHeaderNames;
import io.netty.handler.codec.http.HttpHeaderValues;
import io.netty.handler.codec.http.HttpMessage;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpObjectAggregator;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpResponseStatus;
import io.netty.handler.codec.http.HttpUtil;
import io.netty.handler.codec.http.HttpVersion;
import io.netty.util.ReferenceCountUtil;
import java.nio.charset.StandardCharsets;
import java.util.Locale;

/** Collects a request as TorchServe does, and mends those that it would answer badly. */
final class Intake extends HttpObjectAggregator {
    Intake(int maxBytes) {
        super(maxBytes);
    }

    @Override
    protected void finishAggregation(FullHttpMessage message) throws Exception {
        super.finishAggregation(message);
        FullHttpRequest request = (FullHttpRequest) message;
        // curl labels --data-binary as a form, and TorchServe would take the image apart.
        if (HttpHeaderValues.APPLICATION_X_WWW_FORM_URLENCODED.contentEqualsIgnoreCase(
                HttpUtil.getMimeType(request))) {
            request.headers().set(HttpHeaderNames.CONTENT_TYPE, HttpHeaderValues.APPLICATION_OCTET_STREAM);
        }
        // A plugin cannot answer HEAD. The codec still knows the method, and drops the body.
        if (request.method().equals(HttpMethod.HEAD) && request.uri().equals("/ping")) {
            request.setMethod(HttpMethod.GET);
        }
    }

    @Override
    protected Object newContinueResponse(HttpMessage start, int maxBytes, ChannelPipeline pipeline) {
        Object stock = super.newContinueResponse(start, maxBytes, pipeline);
        if (stock instanceof HttpResponse
                && ((HttpResponse) stock).status().equals(HttpResponseStatus.REQUEST_ENTITY_TOO_LARGE)) {
            ReferenceCountUtil.release(stock);
            return tooLarge();
        }
        return stock;
    }

    @Override
    protected void handleOversizedMessage(ChannelHandlerContext context, HttpMessage message) {
        // The rest of the body is read and dropped: closing now would hide the reply from the client.
        context.writeAndFlush(tooLarge());
    }

    private FullHttpResponse tooLarge() {
        String message = String.format(Locale.ROOT, "The request is over this server's limit of %,d"
                + " bytes. Send the image as JPEG, or raise the setting `max_bytes`.", maxContentLength());
        byte[] body = Errors.json(413, "TooLarge", message).toString().getBytes(StandardCharsets.UTF_8);
        FullHttpResponse response = new DefaultFullHttpResponse(
                HttpVersion.HTTP_1_1, HttpResponseStatus.REQUEST_ENTITY_TOO_LARGE, Unpooled.wrappedBuffer(body));
        response.headers().set(HttpHeaderNames.CONTENT_TYPE, HttpHeaderValues.APPLICATION_JSON);
        HttpUtil.setContentLength(response, body.length);
        return response;
    }
}
