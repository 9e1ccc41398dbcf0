//! Tokens, with keys from files.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use geminga_auth::sign_hs256;
use geminga_auth::token::{Curve, KeyPair, Signer};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::*;

const SECRET_FILE: &str = "token_secret_file";
const PUBLIC_FILE: &str = "token_public_key_file";

/// With exactly these bytes as the key.
fn hmac(algorithm: Algorithm, key: &[u8], claims: &Value) -> String {
    jsonwebtoken::encode(
        &Header::new(algorithm),
        claims,
        &EncodingKey::from_secret(key),
    )
    .unwrap()
}

fn for_ada(key: &[u8]) -> String {
    hmac(Algorithm::HS256, key, &json!({ "sub": "ada" }))
}

fn der(pem: &str) -> Vec<u8> {
    pem::parse(pem).unwrap().into_contents()
}

#[test]
fn a_secret_is_taken_as_each_tool_reads_its_file() {
    let binary = [b"\n\xff", &[7; 29][..], b"\n"].concat();
    let long = [0xfb; 64];
    let encoded = BASE64_STANDARD.encode(long);
    let wrapped = format!("{}\n{}\n", &encoded[..64], &encoded[64..]);
    let saved = |before: &[u8], after: &[u8]| [before, SECRET, after].concat();
    let cases: [(&[u8], &[u8]); 8] = [
        (&binary, &binary),
        (&saved(b"", b"\n"), SECRET),
        (&saved(b"", b"\n"), &saved(b"", b"\n")),
        (&saved(b"\xef\xbb\xbf", b" \r\n\r\n"), SECRET),
        (encoded.as_bytes(), encoded.as_bytes()),
        (encoded.as_bytes(), &long),
        (wrapped.as_bytes(), &long),
        (&BASE64_URL_SAFE_NO_PAD.encode(long).into_bytes(), &long),
    ];
    for (content, key) in cases {
        let server = Server::with(SECRET_FILE, content);
        for algorithm in [Algorithm::HS256, Algorithm::HS384, Algorithm::HS512] {
            assert_eq!(
                server.token(&hmac(algorithm, key, &json!({ "sub": "ada" }))),
                ada()
            );
        }
        assert_eq!(server.token(&sign_hs256(content, "ada", None)), ada());
        for wrong in [&key[1..], b""] {
            assert_eq!(server.token(&for_ada(wrong)), Err(Refusal::BadSignature));
        }
    }
}

#[test]
fn what_is_no_secret_stops_the_start() {
    let public = sample_text("rsa.pem");
    let wide: Vec<u8> = SECRET.iter().flat_map(|&byte| [byte, 0]).collect();
    for (content, cause) in [
        (Vec::new(), "this has 0"),
        (vec![b'\n'; 40], "this has 0"),
        (b"hunter2\n".to_vec(), "this has 7"),
        ([b"\xff\xfe", &wide[..]].concat(), "UTF-16"),
        (public.clone().into(), "not a secret"),
        (der(&public), "not a secret"),
        (sample("jwks.json"), "not a secret"),
    ] {
        Server::assert_refuses(SECRET_FILE, content, cause);
    }
}

#[test]
fn a_public_key_checks_its_own_algorithms_in_every_form() {
    let rsa = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"];
    let pem = sample_text("rsa.pem");
    let both = sample_text("p256.pem") + &sample_text("p384.pem");
    let cases: [(Vec<u8>, &[&str]); 10] = [
        (pem.clone().into(), &rsa),
        (
            format!("\u{feff}\r\n{}", pem.replace('\n', "\r\n")).into(),
            &rsa,
        ),
        (der(&pem), &rsa),
        ((BASE64_STANDARD.encode(der(&pem)) + "\n").into(), &rsa),
        (sample("rsa-pkcs1.pem"), &rsa),
        (sample("rsa-certificate.pem"), &rsa),
        (der(&sample_text("p256.pem")), &["ES256"]),
        (sample("p384.pem"), &["ES384"]),
        (both.into(), &["ES256", "ES384"]),
        (sample("ed25519.pem"), &["EdDSA"]),
    ];
    for (content, own) in cases {
        let server = Server::with(PUBLIC_FILE, content);
        for algorithm in rsa.iter().chain(&["ES256", "ES384", "EdDSA"]) {
            let expected = if own.contains(algorithm) {
                ada()
            } else {
                Err(Refusal::UnknownKey)
            };
            assert_eq!(
                server.token(&sample_token(algorithm)),
                expected,
                "{algorithm}"
            );
        }
    }
}

#[test]
fn a_public_key_that_cannot_serve_stops_the_start() {
    let pem = sample_text("rsa.pem");
    for (content, cause) in [
        (sample_text("rsa-1024.pem"), "not 1024"),
        (sample_text("p521.pem"), "RSA, P-256, P-384 or Ed25519"),
        (
            KeyPair::generate(Curve::P256).unwrap().private,
            "private key",
        ),
        (pem[..200].to_owned(), "no public key"),
        (pem.repeat(5), "over 4 keys"),
        (String::new(), "no public key"),
    ] {
        Server::assert_refuses(PUBLIC_FILE, content, cause);
    }
}

#[test]
fn a_public_key_is_never_a_secret() {
    let pem = sample_text("rsa.pem");
    let files = [(PUBLIC_FILE, pem.as_bytes()), (SECRET_FILE, SECRET)];
    for (count, refusal) in [(1, Refusal::UnknownKey), (2, Refusal::BadSignature)] {
        let server = Server::try_start(&files[..count], json!({})).unwrap();
        for key in [
            pem.clone().into(),
            der(&pem),
            der(&sample_text("rsa-pkcs1.pem")),
        ] {
            assert_eq!(server.token(&for_ada(&key)), Err(refusal.clone()));
        }
    }
}

#[test]
fn a_header_cannot_turn_the_check_off() {
    let server = Server::with(SECRET_FILE, SECRET);
    let good = for_ada(SECRET);
    let [_, claims, signature] = good.split('.').collect::<Vec<_>>()[..] else {
        panic!("{good}");
    };
    let unsupported = Refusal::Malformed("its algorithm is not supported");
    let extended = Refusal::Malformed("it needs an extension of JWT");
    for (header, signature, refusal) in [
        (r#"{"alg":"none"}"#, "", Refusal::Unsigned),
        (r#"{"alg":"NoNe"}"#, signature, Refusal::Unsigned),
        (r#"{"alg":"HS256"}"#, "", Refusal::Unsigned),
        ("{}", signature, Refusal::Unsigned),
        (r#"{"alg":"ES512"}"#, signature, unsupported),
        (r#"{"alg":"HS256","crit":["b64"]}"#, signature, extended),
    ] {
        let token = format!(
            "{}.{claims}.{signature}",
            BASE64_URL_SAFE_NO_PAD.encode(header)
        );
        assert_eq!(server.token(&token), Err(refusal), "{header}");
    }
}

#[test]
fn no_damaged_token_is_accepted() {
    let files = [(SECRET_FILE, SECRET), ("token_jwks", &sample("jwks.json"))];
    let server = Server::try_start(&files, json!({})).unwrap();
    let mut random = SmallRng::seed_from_u64(6);
    for good in [
        for_ada(SECRET),
        sample_token("RS256"),
        sample_token("ES256"),
    ] {
        assert_eq!(server.token(&good), ada());
        for _ in 0..500 {
            let (mut token, place) = (
                good.clone().into_bytes(),
                random.random_range(0..good.len()),
            );
            match random.random_range(0..3) {
                0 => token.truncate(place),
                1 => token.insert(place, random.random_range(33..=255)),
                _ => token[place] ^= 1 << random.random_range(0..8),
            }
            let verdict = server.role(Proof::from_connect("token", &token, None));
            assert!(verdict.is_err(), "{}", token.escape_ascii());
        }
    }
    let nested = BASE64_URL_SAFE_NO_PAD.encode("[".repeat(20_000));
    let refusal = Refusal::Malformed("it is not a JWT");
    assert_eq!(server.token(&format!("{nested}.e30.a")), Err(refusal));
    assert_eq!(server.token(&"a".repeat(40_000)), Err(Refusal::TooLarge));
}

#[test]
fn claims_are_held_to_the_clock_and_the_settings() {
    let now = NOW_MS as f64 / 1000.0;
    let not_a_time = || Err(Refusal::Malformed("exp and nbf must be numbers"));
    let no_role = |claim: &str| Err(Refusal::NoRole(claim.into()));
    let (plain, skewed) = (json!({}), json!({ "token_clock_skew_seconds": 5 }));
    let audience = json!({ "token_audience": "pulsar" });
    let issuer = json!({ "token_issuer": "https://id" });
    let claim = json!({ "token_role_claim": "https://id/roles" });
    for (settings, mut claims, expected) in [
        (&plain, json!({ "exp": now + 0.25, "nbf": now }), ada()),
        (&plain, json!({ "exp": now }), Err(Refusal::Expired)),
        (&plain, json!({ "exp": -1 }), Err(Refusal::Expired)),
        (&plain, json!({ "nbf": now + 0.25 }), Err(Refusal::Early)),
        (&plain, json!({ "exp": "never" }), not_a_time()),
        (
            &plain,
            json!({ "exp": null, "aud": "any", "iss": "any" }),
            ada(),
        ),
        (
            &skewed,
            json!({ "exp": now - 4.0, "nbf": now + 5.0 }),
            ada(),
        ),
        (&skewed, json!({ "exp": now - 5.0 }), Err(Refusal::Expired)),
        (&skewed, json!({ "exp": 1e300 }), ada()),
        (&audience, json!({ "aud": "pulsar" }), ada()),
        (&audience, json!({ "aud": ["web", "pulsar"] }), ada()),
        (
            &audience,
            json!({ "aud": "pulsar2" }),
            Err(Refusal::WrongAudience),
        ),
        (&audience, json!({}), Err(Refusal::WrongAudience)),
        (&issuer, json!({ "iss": "https://id" }), ada()),
        (
            &issuer,
            json!({ "iss": "https://id/" }),
            Err(Refusal::WrongIssuer),
        ),
        (&issuer, json!({}), Err(Refusal::WrongIssuer)),
        (
            &claim,
            json!({ "https://id/roles": ["ops", "dev"] }),
            Ok("ops".into()),
        ),
        (&claim, json!({}), no_role("https://id/roles")),
        (&plain, json!({ "sub": 7 }), no_role("sub")),
        (&plain, json!({ "sub": "" }), Err(Refusal::BadRole)),
        (&plain, json!({ "sub": "ada\nroot" }), Err(Refusal::BadRole)),
        (
            &plain,
            json!({ "sub": "a".repeat(513) }),
            Err(Refusal::BadRole),
        ),
    ] {
        let server = Server::try_start(&[(SECRET_FILE, SECRET)], settings.clone()).unwrap();
        claims
            .as_object_mut()
            .unwrap()
            .entry("sub")
            .or_insert("ada".into());
        assert_eq!(
            server.token(&hmac(Algorithm::HS256, SECRET, &claims)),
            expected,
            "{claims}"
        );
    }
}

#[test]
fn a_connection_is_told_to_the_millisecond_when_its_token_ends() {
    let settings = json!({ "token_clock_skew_seconds": 2 });
    let server = Server::try_start(&[(SECRET_FILE, SECRET)], settings).unwrap();
    let token = hmac(
        Algorithm::HS256,
        SECRET,
        &json!({ "sub": "ada", "exp": 1_900_000_000.125 }),
    );
    let proof = Proof::from_connect("token", token.as_bytes(), None);
    let principal = block_on(server.authenticator.authenticate(&proof, NOW_MS)).unwrap();
    assert_eq!(principal.expires_ms, Some(1_900_000_002_125));
}

#[test]
fn a_new_key_pair_signs_from_pem_and_from_der() {
    for curve in [Curve::P256, Curve::P384] {
        let pair = KeyPair::generate(curve).unwrap();
        let server = Server::with(PUBLIC_FILE, &pair.public);
        let sign = |private: &[u8]| {
            let signer = Signer::from_private_key(private).unwrap();
            server.token(&signer.sign(&json!({ "sub": "ada" }), None).unwrap())
        };
        assert_eq!(sign(pair.private.as_bytes()), ada());
        assert_eq!(sign(&der(&pair.private)), ada());
        let other = KeyPair::generate(curve).unwrap().private;
        assert_eq!(sign(other.as_bytes()), Err(Refusal::BadSignature));
        assert!(Signer::from_private_key(pair.public.as_bytes()).is_err());
    }
}

#[test]
fn a_changed_file_takes_over_and_a_broken_one_does_not() {
    let files = [(SECRET_FILE, SECRET), (PUBLIC_FILE, &sample("rsa.pem"))];
    let server = Server::try_start(&files, json!({})).unwrap();
    let new = b"the secret that comes after the first one";
    // It is looked at no later than the other, whose change is awaited.
    std::fs::write(server.path(SECRET_FILE), "").unwrap();
    server.rewrite(PUBLIC_FILE, sample("p256.pem"));
    assert_eq!(server.token(&for_ada(SECRET)), ada());
    assert_eq!(server.token(&sample_token("ES256")), ada());
    assert_eq!(
        server.token(&sample_token("RS256")),
        Err(Refusal::UnknownKey)
    );

    server.rewrite(SECRET_FILE, new);
    assert_eq!(server.token(&for_ada(new)), ada());
    assert_eq!(server.token(&for_ada(SECRET)), Err(Refusal::BadSignature));
    assert_eq!(server.authenticator.generation(), 2);
}
