package pixserve;

import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyFactory;
import java.security.KeyStore;
import java.security.PrivateKey;
import java.security.PublicKey;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;

/** Reads PEM files. TorchServe's own reader knows only RSA, and its TLS only version 1.2. */
final class Tls {
    private static final int SEQUENCE = 0x30;
    private static final int OCTET_STRING = 0x04;
    private static final byte[] VERSION_ZERO = {0x02, 1, 0};

    private Tls() {}

    static SSLContext context(String certFile, String keyFile) throws IOException, GeneralSecurityException {
        List<Certificate> chain = new ArrayList<>();
        for (Matcher block = blocks(certFile, "()CERTIFICATE"); block.find(); ) {
            chain.add(CertificateFactory.getInstance("X.509")
                    .generateCertificate(new ByteArrayInputStream(contentOf(block))));
        }
        // Unlike PKCS12, JKS takes a chain in any order, as browsers and OpenSSL do.
        KeyStore store = KeyStore.getInstance("JKS");
        char[] noPassword = {};
        store.load(null, null);
        PrivateKey key = privateKey(keyFile, chain.get(0).getPublicKey());
        store.setKeyEntry("server", key, noPassword, chain.toArray(new Certificate[0]));
        KeyManagerFactory keys = KeyManagerFactory.getInstance(KeyManagerFactory.getDefaultAlgorithm());
        keys.init(store, noPassword);
        SSLContext context = SSLContext.getInstance("TLS");
        context.init(keys.getKeyManagers(), null, null);
        return context;
    }

    private static PrivateKey privateKey(String file, PublicKey match) throws IOException, GeneralSecurityException {
        Matcher block = blocks(file, "(RSA |EC |)PRIVATE KEY");
        if (!block.find()) {
            throw new GeneralSecurityException(file + " holds no RSA, EC or PKCS#8 key");
        }
        byte[] der = contentOf(block);
        if (!block.group(1).isEmpty()) {
            // PKCS#8 is the older forms with their algorithm in front, which the public key has too.
            der = element(SEQUENCE, VERSION_ZERO, firstInside(match.getEncoded()), element(OCTET_STRING, der));
        }
        return KeyFactory.getInstance(match.getAlgorithm()).generatePrivate(new PKCS8EncodedKeySpec(der));
    }

    private static Matcher blocks(String file, String label) throws IOException {
        String text = Files.readString(Path.of(file), StandardCharsets.ISO_8859_1);
        return Pattern.compile("-----BEGIN " + label + "-----([^-]*)-----END").matcher(text);
    }

    private static byte[] contentOf(Matcher block) {
        return Base64.getMimeDecoder().decode(block.group(2));
    }

    /** Of a DER sequence whose first element is shorter than 128 bytes. */
    private static byte[] firstInside(byte[] sequence) {
        int start = 2 + (sequence[1] < 0 ? sequence[1] & 0x7f : 0);
        return Arrays.copyOfRange(sequence, start, start + 2 + sequence[start + 1]);
    }

    private static byte[] element(int tag, byte[]... parts) {
        int length = Arrays.stream(parts).mapToInt(part -> part.length).sum();
        ByteArrayOutputStream der = new ByteArrayOutputStream();
        der.write(tag);
        int lengthBytes = length < 0x100 ? 1 : 2;
        if (length >= 0x80) {
            der.write(0x80 | lengthBytes);
        }
        der.write(ByteBuffer.allocate(2).putShort((short) length).array(), 2 - lengthBytes, lengthBytes);
        Arrays.stream(parts).forEach(der::writeBytes);
        return der.toByteArray();
    }
}
