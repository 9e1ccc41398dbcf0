package geminga;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.api.Authentication;
import org.apache.pulsar.client.api.AuthenticationFactory;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.PulsarClientException;
import org.apache.pulsar.client.api.SubscriptionType;
import org.junit.jupiter.api.Test;

/** TLS on both ports, with a token or a client certificate. */
class TlsTest extends ClientFixture {
    @Test
    void messagesCrossWithAToken() throws Exception {
        var token = Files.readString(Path.of(file("admin.jwt"))).strip();
        exchange("PULSAR_TLS_URL", AuthenticationFactory.token(token));
    }

    @Test
    void messagesCrossWithACertificate() throws Exception {
        exchange("PULSAR_TLS_URL", certificate("admin"));
    }

    @Test
    void anHttpsServiceUrlLeadsToTheTlsPortAndServesTheAdminClient() throws Exception {
        exchange("PULSAR_HTTPS_URL", certificate("admin"));
        try (var admin = PulsarAdmin.builder()
                .serviceHttpUrl(System.getenv("PULSAR_HTTPS_URL"))
                .authentication(certificate("admin"))
                .tlsTrustCertsFilePath(file("ca.pem"))
                .enableTlsHostnameVerification(true)
                .build()) {
            assertEquals(100, admin.topics().getStats(topic).getMsgInCounter());
        }
    }

    @Test
    void aCertificateFromAnotherCaGetsNowhere() throws Exception {
        connectSecurely("PULSAR_TLS_URL", certificate("forged"), 1);
        assertThrows(PulsarClientException.class, () -> unbatched().create());
    }

    private void exchange(String urlVariable, Authentication login) throws Exception {
        connectSecurely(urlVariable, login, PATIENCE_SECONDS);
        var consumer = consumer(SubscriptionType.Exclusive).subscribe();
        publish(unbatched().create(), 0, 100);
        assertEquals(range(0, 100), numbersOf(receive(consumer, 100)));
    }

    private void connectSecurely(String urlVariable, Authentication login, int seconds) throws Exception {
        disconnect();
        client = PulsarClient.builder()
                .serviceUrl(System.getenv(urlVariable))
                .authentication(login)
                .tlsTrustCertsFilePath(file("ca.pem"))
                .enableTlsHostnameVerification(true)
                .operationTimeout(seconds, SECONDS)
                .build();
    }

    private static Authentication certificate(String name) {
        return AuthenticationFactory.TLS(file(name + ".pem"), file(name + ".key"));
    }

    private static String file(String name) {
        return Path.of(System.getenv("SECURE_FILES"), name).toString();
    }
}
