//! Users in an htpasswd file.

use futures::FutureExt;
use geminga_auth::{Principal, sign_hs256};

use crate::*;

const HTPASSWD: &str = "htpasswd_file";

/// Of every user in the sample, each of whom is named after the kind of hash.
const PASSWORD: &str = "pass: wörd of over sixteen bytes";

/// Their passwords are `x` and `second`.
const ADA: &str = "ada:$apr1$abc$51YrpNiEtKAQp4coykJmu.";
const ADA_LATER: &str = "ada:$apr1$abcdefgh$5nOF3h3vL5P1w77cWx62u1";

/// No password fits, and finding that out takes a good part of a second or more.
const SLOW: &str = "slow:$2y$12$ENMKy4GmWlebffac0n2P6.waWgJDPSO.vtcefzbW/oW6BKXmNuJ4.";

fn begin<'a>(
    server: &'a Server,
    pair: &str,
) -> impl Future<Output = Result<Principal, Refusal>> + Unpin + use<'a> {
    let proof = Proof::from_connect("basic", pair.as_bytes(), None);
    Box::pin(async move { server.authenticator.authenticate(&proof, NOW_MS).await })
}

#[test]
fn each_kind_of_hash_takes_its_password_and_no_other() {
    let server = Server::with(HTPASSWD, sample("htpasswd"));
    for user in ["apr1", "md5", "sha256", "sha512", "bcrypt", "crypt"] {
        assert_eq!(server.basic(&format!("{user}:{PASSWORD}")), Ok(user.into()));
        for wrong in ["", &PASSWORD[1..], &"p".repeat(513)] {
            assert_eq!(
                server.basic(&format!("{user}:{wrong}")),
                Err(Refusal::WrongPassword)
            );
        }
    }
}

#[test]
fn an_unknown_name_is_refused_as_a_wrong_password_is_even_with_the_hash_that_stands_in() {
    let server = Server::with(HTPASSWD, ADA);
    assert_eq!(server.basic("ada:x"), ada());
    for pair in ["bob:x", "Ada:x", "ada :x", ":x", "ada:y"] {
        assert_eq!(server.basic(pair), Err(Refusal::WrongPassword), "{pair}");
    }
    assert_eq!(server.basic("ada"), Err(Refusal::NotAPair));
    assert_eq!(
        Server::with(HTPASSWD, "").basic("ada:x"),
        Err(Refusal::WrongPassword)
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    for text in [
        format!("\u{feff}{ADA}\r\n\r\n"),
        format!("# staff\r{SLOW}\r  {ADA} \r"),
        format!("{ADA}:Ada Lovelace\n"),
    ] {
        assert_eq!(Server::with(HTPASSWD, text).basic("ada:x"), ada());
    }
}

#[test]
fn a_bad_line_is_named_and_not_quoted() {
    for (line, cause) in [
        ("bob:hunter2", "line 2: the password is not hashed"),
        (
            "bob:{SHA}87u9ZqY9S/F0eUBXjsPQEDUw4h0=",
            "line 2: the password is not hashed",
        ),
        ("bob hunter2", "line 2: expected NAME:HASH"),
        (&SLOW.replace("$12$", "$31$"), "line 2: bcrypt's cost"),
        (&SLOW[..40], "line 2: the password is not hashed"),
        ("bob:$6$rounds=999999999$a$b", "line 2: SHA-crypt's rounds"),
        (ADA_LATER, "lines 1 and 2 are for the same user"),
    ] {
        let started = Server::try_start(
            &[(HTPASSWD, format!("{ADA}\n{line}").as_bytes())],
            json!({}),
        );
        let error = started.err().expect(cause);
        assert!(
            error.contains(cause) && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[test]
fn a_remembered_password_ends_with_its_line() {
    let server = Server::with(HTPASSWD, ADA);
    assert_eq!(server.basic("ada:x"), ada());
    server.rewrite(HTPASSWD, ADA_LATER);
    assert_eq!(server.basic("ada:x"), Err(Refusal::WrongPassword));
    assert_eq!(server.basic("ada:second"), ada());
    // Now her old hash is the one that stands in for names which are no user's.
    server.rewrite(HTPASSWD, ADA_LATER.replace("ada", "bob"));
    assert_eq!(server.basic("ada:second"), Err(Refusal::WrongPassword));
}

#[test]
fn wrong_passwords_fill_a_bounded_queue_and_hold_up_no_token_or_known_password() {
    let users = format!("{ADA}\n{SLOW}");
    let files = [(HTPASSWD, users.as_bytes()), ("token_secret_file", SECRET)];
    let server = Server::try_start(&files, json!({})).unwrap();
    assert_eq!(server.basic("ada:x"), ada());

    let mut waiting = Vec::new();
    let mut busy_among = |pairs: Vec<String>| {
        let is_busy = |pair: &&String| {
            let mut check = begin(&server, pair);
            let verdict = (&mut check).now_or_never();
            waiting.push(check);
            verdict.is_some_and(|verdict| verdict.unwrap_err() == Refusal::Busy)
        };
        pairs.iter().filter(is_busy).count()
    };
    assert_eq!(busy_among(vec!["slow:same".into(); 1000]), 0);
    assert!(busy_among((0..100).map(|n| format!("slow:{n}")).collect()) >= 90);
    assert!(busy_among((0..1000).map(|n| format!("{n}:guess")).collect()) >= 700);

    // Neither is so much as made to wait.
    assert!(begin(&server, "ada:x").now_or_never().unwrap().is_ok());
    let token = Proof::from_connect("token", sign_hs256(SECRET, "ada", None).as_bytes(), None);
    assert!(
        server
            .authenticator
            .authenticate(&token, NOW_MS)
            .now_or_never()
            .unwrap()
            .is_ok()
    );
}
