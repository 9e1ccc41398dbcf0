package clients

import (
	"crypto/tls"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

func secureFile(name string) string {
	return filepath.Join(os.Getenv("SECURE_FILES"), name)
}

func certificate(name string) pulsar.Authentication {
	return pulsar.NewAuthenticationTLS(secureFile(name+".pem"), secureFile(name+".key"))
}

func secureOptions(urlVariable string, login pulsar.Authentication) pulsar.ClientOptions {
	return pulsar.ClientOptions{
		URL:                   os.Getenv(urlVariable),
		Authentication:        login,
		TLSTrustCertsFilePath: secureFile("ca.pem"),
		TLSValidateHostname:   true,
		OperationTimeout:      patience,
	}
}

func TestMessagesCrossTLSWithATokenOrACertificate(t *testing.T) {
	token := pulsar.NewAuthenticationTokenFromFile(secureFile("admin.jwt"))
	older := secureOptions("PULSAR_TLS_URL", certificate("admin"))
	older.TLSMaxVersion = tls.VersionTLS12
	for name, options := range map[string]pulsar.ClientOptions{
		"token":                  secureOptions("PULSAR_TLS_URL", token),
		"token over HTTPS":       secureOptions("PULSAR_HTTPS_URL", token),
		"certificate":            secureOptions("PULSAR_TLS_URL", certificate("admin")),
		"certificate over HTTPS": secureOptions("PULSAR_HTTPS_URL", certificate("admin")),
		"certificate in TLS 1.2": older,
	} {
		t.Run(name, func(t *testing.T) {
			// All clients share this pool, and a kept connection has the certificate that it began with.
			http.DefaultClient.CloseIdleConnections()
			f := newFixtureWith(t, options)
			consumer := f.join(pulsar.Exclusive, "a")
			f.publish(f.producer(unbatched), 0, 100)
			f.Equal(span(0, 100), f.numbers(f.gather(100, consumer)))
		})
	}
}

func TestACertificateFromAnotherCAGetsNowhere(t *testing.T) {
	options := secureOptions("PULSAR_TLS_URL", certificate("forged"))
	options.OperationTimeout = time.Second
	f := newFixtureWith(t, options)
	_, err := f.client.CreateProducer(pulsar.ProducerOptions{Topic: f.topic})
	f.Error(err)
}
