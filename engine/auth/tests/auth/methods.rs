//! Which method applies, the certificate's role, and settings that go together.

use geminga_auth::sign_hs256;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

use crate::*;

fn certificate(common_name: Option<&str>, last_year: i32) -> Vec<u8> {
    let mut params = CertificateParams::new(["host".to_owned()]).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::OrganizationName, "CN=root");
    if let Some(name) = common_name {
        params.distinguished_name.push(DnType::CommonName, name);
    }
    params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    params
        .self_signed(&KeyPair::generate().unwrap())
        .unwrap()
        .der()
        .to_vec()
}

fn with_every_method(mut settings: Value) -> Server {
    settings["certificates"] = json!(true);
    let users = b"ada:$apr1$abc$51YrpNiEtKAQp4coykJmu.";
    Server::try_start(
        &[("token_secret_file", SECRET), ("htpasswd_file", users)],
        settings,
    )
    .unwrap()
}

#[test]
fn a_certificates_last_common_name_is_its_role() {
    let server = Server::try_start(&[], json!({ "certificates": true })).unwrap();
    // Of X.509's first version, and for DC=org, CN=Users, CN=ada.
    let old = pem::parse(sample("rsa-certificate.pem"))
        .unwrap()
        .into_contents();
    for (der, expected) in [
        (old.clone(), ada()),
        (
            certificate(Some("Ada, Countess"), 2100),
            Ok("Ada, Countess".into()),
        ),
        (
            certificate(Some("root\0.example"), 2100),
            Err(Refusal::BadRole),
        ),
        (
            certificate(Some("ada"), 2020),
            Err(Refusal::CertificateExpired),
        ),
        (certificate(None, 2100), Err(Refusal::NoCommonName)),
        (old[..100].to_vec(), Err(Refusal::NoCommonName)),
    ] {
        assert_eq!(
            server.role(Proof::from_connect("tls", b"", Some(&der))),
            expected
        );
        assert_eq!(server.role(Proof::from_http(None, Some(&der))), expected);
    }
}

#[test]
fn a_certificate_names_a_role_only_where_asked_and_when_nothing_else_is_shown() {
    let der = certificate(Some("host"), 2100);
    let server = with_every_method(json!({}));
    let show =
        |method, data: &str| server.role(Proof::from_connect(method, data.as_bytes(), Some(&der)));
    assert_eq!(show("none", ""), Ok("host".into()));
    assert_eq!(show("basic", "ada:x"), ada());
    assert_eq!(
        show("token", &sign_hs256(SECRET, "ada", Some(0))),
        Err(Refusal::Expired)
    );

    let server = Server::with("token_secret_file", SECRET);
    assert_eq!(
        server.role(Proof::from_http(None, Some(&der))),
        Err(Refusal::NoCredentials)
    );
    let refusal = server
        .role(Proof::from_connect("tls", b"", Some(&der)))
        .unwrap_err();
    assert!(refusal.to_string().contains("does not take certificates"));
}

#[test]
fn credentials_are_read_as_clients_send_them() {
    let server = with_every_method(json!({}));
    let token = sign_hs256(SECRET, "ada", None);
    let header = |text: &str| server.role(Proof::from_http(Some(text.as_bytes()), None));
    for text in [
        format!("Bearer {token}"),
        format!("bearer  {token} "),
        "BASIC YWRhOng=".into(),
        "Basic YWRhOng".into(),
    ] {
        assert_eq!(header(&text), ada(), "{text}");
    }
    assert_eq!(server.token(&format!("\u{feff}{token}\r\n")), ada());
    assert_eq!(header("Bearer"), Err(Refusal::Malformed("it is empty")));
    assert_eq!(header("Basic ada:x"), Err(Refusal::NotAPair));
    assert_eq!(header(""), Err(Refusal::NoCredentials));
    assert!(matches!(header(&token), Err(Refusal::MethodOff(_))));
}

#[test]
fn the_anonymous_role_is_for_those_who_show_nothing_that_the_server_can_check() {
    let server =
        with_every_method(json!({ "anonymous_role": "guest", "superuser_roles": "ops, ada" }));
    let show = |method, data: &str| {
        let proof = Proof::from_connect(method, data.as_bytes(), None);
        let principal = block_on(server.authenticator.authenticate(&proof, NOW_MS));
        principal.map(|it| (it.role.to_string(), it.is_anonymous, it.is_superuser))
    };
    for method in ["", "none", "athenz"] {
        assert_eq!(show(method, "ada:x"), Ok(("guest".into(), true, false)));
    }
    assert_eq!(show("basic", "ada:x"), Ok(("ada".into(), false, true)));
    assert_eq!(show("basic", "ada:y"), Err(Refusal::WrongPassword));
    assert_eq!(show("token", ""), Err(Refusal::Malformed("it is empty")));
    assert_eq!(show("tls", ""), Err(Refusal::NoCertificate));
}

#[test]
fn a_setting_that_would_do_nothing_is_an_error() {
    for (settings, message) in [
        (
            json!({ "superuser_roles": "root" }),
            "superuser_roles needs",
        ),
        (
            json!({ "certificates": true, "token_audience": "a" }),
            "token_audience needs",
        ),
        (
            json!({ "token_jwks": "a.json", "token_jwks_refresh_seconds": 9 }),
            "needs a URL",
        ),
        (
            json!({ "token_jwks": "http://localhost/", "token_jwks_ca_file": "a" }),
            "needs an https",
        ),
        (
            json!({ "certificates": true, "metrics_roles": ["a\n"] }),
            "control characters",
        ),
    ] {
        let config: Config = serde_json::from_value(settings).unwrap();
        let error = config.validate().unwrap_err();
        assert!(error.contains(message), "{error}");
    }
    assert!(Authenticator::load(&Config::default()).unwrap().is_none());
}
