//! A WebSocket session has the rights of its client's role, for as long as that has them.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::websocket::session::Session;

fn path(kind: &str, rest: &str, token: &str) -> String {
    let joint = if rest.contains('?') { '&' } else { '?' };
    format!("v2/{kind}/persistent/acme/shop/{rest}{joint}token={token}")
}

fn token(role: &str) -> String {
    sign_hs256(SECRET, role, None)
}

#[test]
fn a_role_may_do_over_websocket_what_it_is_granted_and_its_token_stays_out_of_the_log() {
    let guarded = Guarded::start(&["--set=log_level=debug"]);
    let status = |path: &str| Session::status(&guarded.server, path, &[]);
    let forged = sign_hs256(b"another secret, of the very same length", "root", None);
    let tokens = [token("writer"), token("reader"), token("stranger"), forged];
    let statuses = |kind, rest| tokens.each_ref().map(|it| status(&path(kind, rest, it)));
    assert_eq!(statuses("producer", "orders"), [101, 403, 403, 401]);
    assert_eq!(statuses("consumer", "orders/s"), [403, 101, 403, 401]);
    assert_eq!(statuses("reader", "orders"), [403, 101, 403, 401]);

    let several = |query| status(&format!("v3/consumer/v3?{query}&token={}", tokens[1]));
    assert_eq!(several("topics=acme/shop/orders,public/default/t"), 403);
    assert_eq!(several("topicsPattern=public/default/.*"), 403);
    assert_eq!(several("topics=acme/shop/a,acme/shop/b"), 101);

    // No other route takes a token from its URL.
    let elsewhere = format!("/admin/v2/tenants?token={}", token("root"));
    assert_eq!(
        guarded.status("anonymous", "GET", &elsewhere, Value::Null),
        401
    );
    let log = guarded.server.process.log().join("\n");
    assert!(log.contains("WebSocket") && !log.contains("eyJ"));
}

#[test]
fn a_session_ends_with_its_token_or_its_grant() {
    let guarded = Guarded::start(&[]);
    let open = |path: String| Session::open(&guarded.server, &path);
    let mut producer = open(path("producer", "orders", &token("writer")));
    let mut consumer = open(path("consumer", "orders/s", &token("reader")));
    producer.publish("granted");
    assert_eq!(consumer.consume(), "granted");
    for (role, session) in [("writer", &mut producer), ("reader", &mut consumer)] {
        let grant = format!("{NAMESPACE}/permissions/{role}");
        assert_eq!(guarded.status("root", "DELETE", &grant, Value::Null), 204);
        assert_eq!(session.closing().0, 4006);
    }

    for kind in ["producer", "reader"] {
        let mut session = crate::support::eventually(|| {
            let soon = Some(geminga_shard::time::wall_ms() + 1500);
            let path = path(kind, "orders", &sign_hs256(SECRET, "owner", soon));
            Session::try_open(&guarded.server, &path, &[]).map_err(|(_, reason)| reason)
        });
        assert_eq!(session.closing(), (4005, "The token has expired".into()));
    }
}

#[test]
fn a_site_that_points_its_name_here_does_not_get_the_anonymous_role() {
    let guarded = Guarded::start(&["--set=auth.anonymous_role=reader"]);
    let status = |headers: &[_]| {
        Session::status(
            &guarded.server,
            "v2/reader/persistent/acme/shop/orders",
            headers,
        )
    };
    let rebound = [("origin", "http://evil.example"), ("host", "evil.example")];
    assert_eq!([status(&[]), status(&rebound)], [101, 403]);
}

#[test]
fn a_session_ends_with_its_user() {
    let directory = scratch();
    let users = directory.path().join("users");
    std::fs::write(&users, "writer:$apr1$7SjcQekh$xwTykor01gcFQ92E5ghg/1\n").unwrap();
    let guarded = Guarded::start(&[&format!("--set=auth.htpasswd_file={}", users.display())]);
    let pair = BASE64_STANDARD.encode("writer:pass: wörd of over sixteen bytes");
    let (path, basic) = (
        "v2/producer/persistent/acme/shop/orders",
        format!("Basic {pair}"),
    );
    let mut producer =
        Session::try_open(&guarded.server, path, &[("authorization", &*basic)]).unwrap();
    producer.publish("by password");
    std::fs::write(&users, "").unwrap();
    assert_eq!(producer.closing().0, 4005);
}

#[test]
fn a_dead_letter_that_may_not_be_published_stays_where_it_is() {
    let guarded = Guarded::start(&[]);
    let open = |path: String| Session::open(&guarded.server, &path);
    let policy = "orders/s?subscriptionType=Shared&maxRedeliverCount=1&ackTimeoutMillis=1";
    let mut consumer = open(path("consumer", policy, &token("reader")));
    open(path("producer", "orders", &token("writer"))).publish("poison");
    assert_eq!(consumer.closing().0, 4006);
    let stats = guarded.read("root", &format!("{TOPIC}/stats"));
    assert_eq!(stats["subscriptions"]["s"]["msgBacklog"], 1);
}
