//! What CONNECT must show, and what happens when that runs out.

use std::time::Duration;

use geminga_shard::time;

use super::*;

const LIFE: Duration = Duration::from_secs(4);

fn short_lived(role: &str) -> String {
    sign_hs256(
        SECRET,
        role,
        Some(time::wall_ms() + LIFE.as_millis() as u64),
    )
}

fn answering(token: &str) -> CommandAuthResponse {
    CommandAuthResponse {
        response: Some(AuthData {
            auth_method_name: Some("token".into()),
            auth_data: Some(token.into()),
        }),
        ..Default::default()
    }
}

async fn challenged(server: &Server, token: &str) -> Client {
    let connect = CommandConnect {
        feature_flags: Some(FeatureFlags {
            supports_auth_refresh: Some(true),
            ..Default::default()
        }),
        ..showing(Some(token))
    };
    let mut client = server.greet(connect).await.unwrap();
    client.publish([plain()]).await;
    let Command::AuthChallenge(asked) = client.answer().await else {
        panic!("no challenge")
    };
    assert_eq!(asked.challenge.unwrap().auth_data(), b"PulsarAuthRefresh");
    client
}

#[test]
fn a_bad_token_is_refused_and_does_not_fall_back_to_the_anonymous_role() {
    guarded(async |server| {
        let good = sign_hs256(SECRET, "root", None);
        let claims = good.split('.').nth(1).unwrap();
        let acting = CommandConnect {
            original_principal: Some("reader".into()),
            ..showing(Some(&good))
        };
        let tokens = [
            sign_hs256(SECRET, "root", Some(time::wall_ms() - 1000)),
            sign_hs256(b"another secret, of the very same length", "root", None),
            // The header is {"alg":"none"}.
            format!("eyJhbGciOiJub25lIn0.{claims}."),
            good[..good.rfind('.').unwrap() + 1].into(),
            "not a token".into(),
        ];
        let connects = tokens.iter().map(|token| showing(Some(token)));
        for connect in connects.chain([acting]) {
            let refusal = server.greet(connect).await.err().unwrap();
            assert_eq!(refusal.error(), ServerError::AuthenticationError);
            assert!(!refusal.message.contains(claims), "{}", refusal.message);
        }
    });
}

#[test]
fn a_renewed_token_keeps_the_connection_and_its_producer() {
    guarded(async |server| {
        let mut client = challenged(server, &short_lived("writer")).await;
        client
            .tell(answering(&sign_hs256(SECRET, "writer", None)))
            .await;
        assert!(client.hear().await.is_none());
        client.publish([plain()]).await;
    });
}

#[test]
fn an_expired_token_that_is_not_renewed_for_the_same_role_ends_the_connection() {
    guarded(async |server| {
        let second = Duration::from_secs(1);
        let connect = showing(Some(&short_lived("writer")));
        let mut cannot_refresh = server.greet(connect).await.unwrap();
        let lasted = cannot_refresh.wait_for_hangup().await;
        assert!(
            (LIFE - 2 * second..LIFE + 2 * second).contains(&lasted),
            "{lasted:?}"
        );

        let mut silent = challenged(server, &short_lived("writer")).await;
        assert!(silent.wait_for_hangup().await < 7 * second);

        let stale = short_lived("writer");
        let mut repeats = challenged(server, &stale).await;
        repeats.tell(answering(&stale)).await;
        assert!(repeats.wait_for_hangup().await < second);

        let mut climbs = challenged(server, &short_lived("writer")).await;
        climbs
            .tell(answering(&sign_hs256(SECRET, "root", None)))
            .await;
        assert!(climbs.wait_for_hangup().await < second);
    });
}

#[test]
fn one_role_cannot_take_every_connection() {
    scenario_with(
        |options| {
            options.authenticator = AUTHENTICATOR.clone();
            options.broker.max_connections = 27;
        },
        async |server| {
            let token = sign_hs256(SECRET, "greedy", None);
            let mut held = Vec::new();
            let refusal = loop {
                match server.greet(showing(Some(&token))).await {
                    Ok(client) => held.push(client),
                    Err(refusal) => break refusal,
                }
            };
            assert_eq!(
                (held.len(), refusal.error()),
                (24, ServerError::ServiceNotReady)
            );
            connect_as(server, "modest").await;
            held.pop();
            time::sleep(Duration::from_secs(1)).await;
            connect_as(server, "greedy").await;
        },
    );
}
