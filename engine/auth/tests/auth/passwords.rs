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
            verdict.is_some_and(|verdict| verdict.unwrap_err().is_temporary())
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

/// From `10.0.0.HOST`, this long after `NOW_MS`.
fn try_from(server: &Server, host: u8, after_ms: u64, pair: &str) -> Result<(), Refusal> {
    let proof = Proof::from_connect("basic", pair.as_bytes(), None);
    let proof = proof.sent_from([10, 0, 0, host].into());
    let check = server.authenticator.authenticate(&proof, NOW_MS + after_ms);
    futures::executor::block_on(check).map(drop)
}

const WRONG: Result<(), Refusal> = Err(Refusal::WrongPassword);
const TOO_MANY: Result<(), Refusal> = Err(Refusal::TooManyGuesses);

#[test]
fn strangers_share_twenty_guesses_at_a_name_and_then_one_a_second_and_lock_no_known_address_out() {
    let server = Server::with(HTPASSWD, ADA);
    assert_eq!(try_from(&server, 1, 0, "ada:x"), Ok(()));
    // The second is no user's, and must not be told apart.
    for name in ["ada", "bob"] {
        let guess = |host, after_ms| try_from(&server, host, after_ms, &format!("{name}:{host}"));
        (100..120).for_each(|host| assert_eq!(guess(host, 5000), WRONG));
        assert_eq!(guess(120, 5999), TOO_MANY);
        assert_eq!((guess(121, 6000), guess(122, 6000)), (WRONG, TOO_MANY));
    }
    assert_eq!(try_from(&server, 2, 6000, "ada:x"), TOO_MANY);
    assert_eq!(try_from(&server, 1, 6000, "ada:x"), Ok(()));
    assert_eq!(try_from(&server, 2, 7000, "ada:x"), Ok(()));

    // A known address may guess no faster, and keeps only itself out.
    let guesses = (0..30).map(|n| try_from(&server, 2, 7000, &format!("ada:{n}")));
    assert_eq!(guesses.filter(|verdict| *verdict == WRONG).count(), 20);
    assert_eq!(try_from(&server, 2, 7000, "ada:x"), TOO_MANY);
    assert_eq!(try_from(&server, 1, 7000, "ada:x"), Ok(()));
}

#[test]
fn a_full_queue_does_not_let_a_remembered_password_be_guessed_without_its_hash() {
    let server = Server::with(HTPASSWD, format!("{ADA}\n{SLOW}"));
    assert_eq!(server.basic("ada:x"), ada());
    let mut waiting = Vec::new();
    for pair in ["slow:0".into()]
        .into_iter()
        .chain((0..30).map(|n| format!("ada:{n}")))
    {
        let mut check = begin(&server, &pair);
        (&mut check).now_or_never();
        waiting.push(check);
    }
    assert_eq!(server.basic("ada:x"), Err(Refusal::TooManyGuesses));
}

#[test]
fn an_outdated_password_that_is_tried_again_and_again_locks_nobody_out() {
    let server = Server::with(HTPASSWD, ADA);
    (0..100).for_each(|_| assert_eq!(try_from(&server, 1, 0, "ada:old"), WRONG));
    assert_eq!(try_from(&server, 1, 0, "ada:x"), Ok(()));
}

#[test]
fn a_clock_that_is_set_back_prolongs_no_wait() {
    let server = Server::with(HTPASSWD, ADA);
    (0..20).for_each(|n| assert_eq!(try_from(&server, 1, 3_600_000, &format!("ada:{n}")), WRONG));
    assert_eq!(try_from(&server, 1, 0, "ada:x"), TOO_MANY);
    assert_eq!(try_from(&server, 1, 1000, "ada:x"), Ok(()));
}

#[test]
fn an_old_password_earns_no_guesses_at_the_new_one() {
    let server = Server::with(HTPASSWD, ADA);
    (1..=40).for_each(|host| assert_eq!(try_from(&server, host, 0, "ada:x"), Ok(())));
    server.rewrite(HTPASSWD, ADA_LATER);
    let guesses = (1..=40).map(|host| try_from(&server, host, 0, &format!("ada:{host}")));
    assert_eq!(guesses.filter(|verdict| *verdict == WRONG).count(), 20);
}

#[test]
fn the_addresses_of_one_ipv6_network_count_as_one() {
    let server = Server::with(HTPASSWD, ADA);
    let from = |host: u16, pair: &str| {
        let proof = Proof::from_connect("basic", pair.as_bytes(), None);
        let proof = proof.sent_from([0xfd00, 0, 0, 1, 0, 0, 0, host].into());
        futures::executor::block_on(server.authenticator.authenticate(&proof, NOW_MS)).map(drop)
    };
    (1..=40).for_each(|host| assert_eq!(from(host, "ada:x"), Ok(())));
    let guesses = (1..=40).map(|host| from(host, &format!("ada:{host}")));
    assert_eq!(guesses.filter(|verdict| *verdict == WRONG).count(), 20);
}
