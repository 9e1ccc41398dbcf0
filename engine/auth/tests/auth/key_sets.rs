//! Keys from a JWKS, in a file or at a mock issuer.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use futures::future::join_all;
use geminga_auth::sign_hs256;

use crate::*;

const JWKS: &str = "token_jwks";

fn jwk(id: &str) -> Value {
    let set: Value = serde_json::from_slice(&sample("jwks.json")).unwrap();
    let mut keys = set["keys"].as_array().unwrap().iter();
    keys.find(|key| key["kid"] == id).unwrap().clone()
}

fn altered(id: &str, field: &str, value: Value) -> Value {
    let mut key = jwk(id);
    key[field] = value;
    key
}

fn set(keys: impl IntoIterator<Item = Value>) -> String {
    json!({ "keys": Vec::from_iter(keys) }).to_string()
}

/// Its thread ends with the test program.
struct Issuer {
    url: String,
    /// The status and the body. With none, a request is left unanswered.
    answer: Arc<Mutex<Option<(u16, String)>>>,
    requests: Arc<Mutex<Vec<Instant>>>,
}

impl Issuer {
    fn start(answer: Option<(u16, String)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let issuer = Self {
            url: format!("http://{}/keys", listener.local_addr().unwrap()),
            answer: Arc::new(Mutex::new(answer)),
            requests: Arc::default(),
        };
        let (answer, requests) = (issuer.answer.clone(), issuer.requests.clone());
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut socket in listener.incoming().flatten() {
                let mut lines = BufReader::new(&socket).lines().map_while(Result::ok);
                lines.find(String::is_empty);
                requests.lock().unwrap().push(Instant::now());
                match answer.lock().unwrap().clone() {
                    Some((status, body)) => drop(socket.write_all(&response(status, &body))),
                    None => unanswered.push(socket),
                }
            }
        });
        issuer
    }

    fn publish(&self, status: u16, body: String) {
        *self.answer.lock().unwrap() = Some((status, body));
    }

    fn requests(&self) -> Vec<Instant> {
        self.requests.lock().unwrap().clone()
    }

    fn follower(&self, refresh_seconds: u32) -> Server {
        let settings = json!({ JWKS: self.url, "token_jwks_refresh_seconds": refresh_seconds });
        Server::try_start(&[("token_secret_file", SECRET)], settings).unwrap()
    }
}

fn response(status: u16, body: &str) -> Vec<u8> {
    format!(
        "HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .into()
}

#[test]
fn a_set_serves_each_kind_of_key_and_passes_over_the_rest() {
    let saved = format!("\u{feff}{}", sample_text("jwks.json").replace('\n', "\r\n"));
    let server = Server::with(JWKS, saved);
    for algorithm in ["RS256", "PS512", "ES256", "ES384", "EdDSA"] {
        assert_eq!(server.token(&sample_token(algorithm)), ada(), "{algorithm}");
    }
    server.rewrite(JWKS, set([]));
    assert_eq!(
        server.token(&sample_token("RS256")),
        Err(Refusal::UnknownKey)
    );
}

#[test]
fn a_key_serves_only_under_its_name_and_for_its_purpose() {
    let unknown = || Err(Refusal::UnknownKey);
    for (field, value, expected) in [
        ("kid", json!("other"), unknown()),
        ("kid", Value::Null, ada()),
        ("use", json!("enc"), unknown()),
        ("key_ops", json!(["encrypt"]), unknown()),
        ("alg", json!("PS256"), unknown()),
        ("alg", json!("HS256"), unknown()),
        ("alg", json!("RS256"), ada()),
    ] {
        let server = Server::with(JWKS, set([altered("rsa", field, value), jwk("p256")]));
        assert_eq!(server.token(&sample_token("RS256")), expected, "{field}");
    }
    let nameless = altered("rsa", "kid", Value::Null);
    let server = Server::with(JWKS, set(vec![nameless; 5]));
    let refusal = Refusal::Malformed("it must name its key, with kid");
    assert_eq!(server.token(&sample_token("RS256")), Err(refusal));
}

#[test]
fn a_set_that_cannot_serve_stops_the_start() {
    let secret = json!({ "kty": "oct", "k": "YSBzZWNyZXQgdGhhdCBhbnlvbmUgY2FuIGZldGNo" });
    for (content, cause) in [
        ("<html>".to_owned(), "not JSON"),
        (jwk("rsa").to_string(), "no list"),
        (
            json!({ "jwks_uri": "https://id/keys" }).to_string(),
            "use the URL in its jwks_uri",
        ),
        (set([secret]), "none of its keys"),
        (set([altered("p256", "x", json!("!"))]), "no \"x\""),
    ] {
        Server::assert_refuses(JWKS, content, cause);
    }
    for url in ["ftp://localhost/keys", "http://ada:hunter2@localhost/keys"] {
        let error = Server::try_start(&[], json!({ JWKS: url })).err().unwrap();
        assert!(
            error.contains("https://") && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[test]
fn a_new_key_is_fetched_when_it_is_first_met_and_unknown_ones_share_their_fetches() {
    let issuer = Issuer::start(Some((200, set([jwk("rsa")]))));
    let server = issuer.follower(300);
    assert_eq!(server.token(&sample_token("RS256")), ada());
    let generation = server.authenticator.generation();

    issuer.publish(200, set([jwk("p256")]));
    assert_eq!(server.token(&sample_token("ES256")), ada());
    assert!(server.authenticator.generation() > generation);

    let (generation, before) = (server.authenticator.generation(), issuer.requests().len());
    let retired = Proof::from_connect("token", sample_token("RS256").as_bytes(), None);
    let checks = (0..200).map(|_| server.authenticator.authenticate(&retired, NOW_MS));
    for verdict in block_on(join_all(checks)) {
        assert_eq!(verdict.unwrap_err(), Refusal::UnknownKey);
    }
    let requests = issuer.requests();
    assert!(requests.len() <= before + 2, "{}", requests.len());
    assert!(
        requests
            .windows(2)
            .all(|pair| pair[1] - pair[0] >= Duration::from_secs(2))
    );
    assert_eq!(server.authenticator.generation(), generation);
}

#[test]
fn a_withdrawn_key_goes_by_itself() {
    let issuer = Issuer::start(Some((200, set([jwk("rsa")]))));
    let server = issuer.follower(1);
    assert_eq!(server.token(&sample_token("RS256")), ada());
    issuer.publish(200, set([jwk("p256")]));
    eventually(|| server.token(&sample_token("RS256")) == Err(Refusal::UnknownKey));
}

#[test]
fn the_last_good_set_outlasts_a_failing_issuer() {
    let issuer = Issuer::start(Some((200, set([jwk("rsa")]))));
    let server = issuer.follower(300);
    assert_eq!(server.token(&sample_token("RS256")), ada());
    let new = set([jwk("p256")]);
    for (status, body) in [(500, new.clone()), (200, new + &" ".repeat(1 << 20))] {
        issuer.publish(status, body);
        let refusal = server.token(&sample_token("ES256")).unwrap_err();
        assert!(refusal.is_temporary(), "{refusal}");
        assert_eq!(server.token(&sample_token("RS256")), ada());
    }
}

#[test]
fn a_silent_issuer_holds_up_only_its_own_tokens_and_not_for_ever() {
    let issuer = Issuer::start(None);
    let server = issuer.follower(300);
    assert_eq!(server.token(&sign_hs256(SECRET, "ada", None)), ada());
    assert_eq!(
        server.token(&sample_token("RS256")),
        Err(Refusal::KeysUnavailable)
    );
    issuer.publish(200, set([jwk("rsa")]));
    assert_eq!(server.token(&sample_token("RS256")), ada());
}

#[test]
fn an_issuer_over_https_must_be_trusted() {
    let identity = || rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (own, stranger) = (identity(), identity());
    let config = rustls::ServerConfig::builder_with_provider(geminga_netproto::tls::provider());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let key = own.signing_key.serialize_der().try_into().unwrap();
    let config = Arc::new(
        config
            .with_single_cert(vec![own.cert.der().clone()], key)
            .unwrap(),
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/keys", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let session = rustls::ServerConnection::new(config.clone()).unwrap();
            let mut stream = rustls::StreamOwned::new(session, socket);
            let mut lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
            if lines.any(|line| line.is_empty()) {
                stream
                    .write_all(&response(200, &set([jwk("rsa")])))
                    .unwrap();
            }
        }
    });
    for (trusted, expected) in [(own, ada()), (stranger, Err(Refusal::KeysUnavailable))] {
        let ca = trusted.cert.pem();
        let server = Server::try_start(
            &[("token_jwks_ca_file", ca.as_bytes())],
            json!({ JWKS: url }),
        );
        assert_eq!(server.unwrap().token(&sample_token("RS256")), expected);
    }
}
