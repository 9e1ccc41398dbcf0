//! A proxy's clients are encrypted all the way, and act in their own roles and no other.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use geminga_auth::sign_hs256;
use geminga_netproto::client::ServerError;
use geminga_netproto::pulsar::proto::CommandProducer;
use geminga_shard::time;

use super::cluster::{AUTH, PEER, Planned, SECRET, TLS, https, plan, start_all};
use super::*;
use crate::cluster::nodes::Node;
use crate::support::certificates::Pair;

const CERTIFICATES: &str = "tls.only=true tls.client_ca_file=public.pem";
const GUARDED: usize = 3;
/// It has no `[auth]`, so that only the brokers stand in a client's way.
const TRUSTING: usize = 4;
const TOPIC: &str = "persistent://public/default/t";

fn planned(transport: &str) -> Planned {
    let roles = ["coord,bookie", "broker", "broker", "proxy", "proxy"];
    let settings = [PEER, transport, TLS, CERTIFICATES, "cluster.quorum=1/1/1"];
    let mut planned = plan(&roles, &settings);
    for node in &mut planned.cluster.nodes[..TRUSTING] {
        for setting in AUTH.split(' ').chain(["auth.certificates=true"]) {
            node.with(&["--set", setting]);
        }
    }
    planned
}

fn start(transport: &str) -> Planned {
    let mut planned = planned(transport);
    start_all(&mut planned.cluster);
    let root = Https {
        connector: planned.public.connector(None),
        token: Some(token("root")),
    };
    for proxy in [GUARDED, TRUSTING].map(|index| &planned.cluster[index]) {
        eventually(|| {
            match root
                .send("GET", &https(proxy, "/metrics"), "")
                .unwrap()
                .body
            {
                text if text.contains(r#"geminga_proxy_brokers{cluster="test"} 2"#) => Ok(()),
                text => Err(text),
            }
        });
    }
    planned
}

fn token(role: &str) -> String {
    sign_hs256(SECRET.as_bytes(), role, None)
}

fn port_of(node: &Node) -> SocketAddr {
    SocketAddr::new(node.host.into(), 16651)
}

fn base64_of(pair: &Pair) -> String {
    let lines = pair.certificate.lines();
    lines.filter(|it| !it.starts_with("-----")).collect()
}

#[test]
fn brokers_authorize_the_role_in_a_clients_token_or_certificate() {
    for transport in ["peer.transport=tls", "peer.transport=quic"] {
        let Planned {
            cluster, public, ..
        } = start(transport);
        let proxy = &cluster[GUARDED];
        let (nameless, ada) = (public.connector(None), public.issue("ada", &[]));
        let ada = public.connector(Some(&ada));
        let ways = [(&nameless, Some(token("ada"))), (&ada, None)];
        let attempt = |(connector, token): &(&Connector, Option<String>), topic: &str| {
            let login = token.clone().map_or(Login::certificate(), Login::token);
            let outcome = round_trip(port_of(proxy), connector, login, topic);
            let client = Https {
                connector: (*connector).clone(),
                token: token.clone(),
            };
            let stats = https(
                proxy,
                &format!("/admin/v2/persistent/public/default/{topic}/stats"),
            );
            let status = client.send("GET", &stats, "").unwrap().status;
            (outcome.err().map(|error| error.code()), status)
        };
        for way in &ways {
            assert_eq!(
                attempt(way, "t"),
                (Some(Some(ServerError::AuthorizationError)), 403)
            );
        }
        let root = Https {
            connector: nameless.clone(),
            token: Some(token("root")),
        };
        let grant = https(proxy, "/admin/v2/namespaces/public/default/permissions/ada");
        let granted = root.send("POST", &grant, r#"["produce", "consume"]"#);
        assert_eq!(granted.unwrap().status, 204);
        // A namespace's first two bundles go to different brokers.
        for (way, topic) in ways.iter().cycle().zip(["a", "b", "c", "d"]) {
            assert_eq!(attempt(way, topic), (None, 200));
        }
        let found = root.json(&https(
            proxy,
            "/lookup/v2/topic/persistent/public/default/a",
        ));
        assert_eq!(
            found["brokerUrlTls"],
            format!("pulsar+ssl://{}", port_of(proxy))
        );
        assert_eq!(found["brokerUrl"], "");
    }
}

#[test]
fn a_client_can_claim_neither_another_clients_certificate_nor_the_proxys_trust() {
    let Planned {
        cluster, public, ..
    } = start("peer.transport=tls");
    let (root, nameless) = (public.issue("root", &[]), public.connector(None));
    let dir = crate::support::scratch();
    let (file, _) = root.save(dir.path(), "root");
    let der = geminga_netproto::tls::pem::certificates(&file).unwrap()[0].to_vec();
    let by_certificate = CommandConnect {
        auth_method_name: Some("tls".into()),
        ..CommandConnect::default()
    };
    for node in [1, GUARDED, TRUSTING].map(|index| &cluster[index]) {
        let status = |connector: &Connector, header: &str| {
            let mut stream = dial(connector, address(&https(node, "/")));
            let request = format!("GET /admin/v2/tenants HTTP/1.0\r\n{header}\r\n");
            stream.write_all(request.as_bytes()).unwrap();
            let mut answer = String::new();
            stream.read_to_string(&mut answer).unwrap();
            answer[9..12].to_owned()
        };
        let real = public.connector(Some(&root));
        assert_eq!(status(&real, ""), "200");
        greet(&real, port_of(node), by_certificate.clone()).unwrap();

        assert_eq!(status(&nameless, ""), "401");
        let header = format!("X-Geminga-Client-Certificate: {}\r\n", base64_of(&root));
        assert_eq!(status(&nameless, &header), "401");
        assert_eq!(status(&nameless, "X-Original-Principal: root\r\n"), "401");
        for claim in [
            CommandConnect::default(),
            CommandConnect {
                client_certificate: Some(der.clone()),
                ..by_certificate.clone()
            },
            CommandConnect {
                auth_method_name: Some("token".into()),
                auth_data: Some(token("ada").into()),
                original_principal: Some("root".into()),
                ..CommandConnect::default()
            },
        ] {
            let refusal = greet(&nameless, port_of(node), claim)
                .err()
                .unwrap()
                .to_string();
            assert!(refusal.contains("AuthenticationError"), "{refusal}");
        }
    }
    let mut plain = Socket::dial(port_of(&cluster[GUARDED]));
    plain.write(&encode(CommandConnect::default()));
    assert!(matches!(plain.receive(), Command::Error(it) if it.message.contains("pulsar+ssl://")));
}

#[test]
fn a_stranger_is_refused_before_any_broker_is_looked_for() {
    let Planned {
        mut cluster,
        public,
        ..
    } = planned("peer.transport=tls");
    [0, GUARDED]
        .into_iter()
        .for_each(|index| cluster[index].spawn());
    let (proxy, connector) = (&cluster[GUARDED], public.connector(None));
    await_line(&proxy.server().process, " ready ");
    let forged = sign_hs256(b"another secret", "root", None);
    for (token, code, status) in [
        (forged, "AuthenticationError", 401),
        (token("ada"), "ServiceNotReady", 503),
    ] {
        let connect = CommandConnect {
            auth_method_name: Some("token".into()),
            auth_data: Some(token.clone().into()),
            ..CommandConnect::default()
        };
        let refusal = greet(&connector, port_of(proxy), connect)
            .err()
            .unwrap()
            .to_string();
        assert!(refusal.contains(code), "{refusal}");
        let ask = |path: &str, token| {
            let connector = connector.clone();
            Https { connector, token }
                .send("GET", &https(proxy, path), "")
                .unwrap()
                .status
        };
        assert_eq!(
            ask(
                &format!("/ws/v2/reader/persistent/a/b/c?token={token}"),
                None
            ),
            status
        );
        assert_eq!(ask("/admin/v2/tenants", Some(token)), status);
        assert_eq!([ask("/", None), ask("/metrics", None)], [503, 401]);
    }
}

#[test]
fn a_token_is_renewed_through_the_proxy_or_its_connection_ends() {
    let Planned {
        cluster, public, ..
    } = start("peer.transport=tls");
    let (proxy, connector) = (port_of(&cluster[GUARDED]), public.connector(None));
    let brief = || sign_hs256(SECRET.as_bytes(), "root", Some(time::wall_ms() + 4000));
    let connect = CommandConnect {
        auth_method_name: Some("token".into()),
        auth_data: Some(brief().into()),
        ..CommandConnect::default()
    };
    let mut unrenewed = greet(&connector, proxy, connect).unwrap();
    unrenewed.write(&encode(CommandProducer {
        topic: TOPIC.into(),
        ..CommandProducer::default()
    }));

    let outlive_a_token = async |follow_steering| {
        let issued = Arc::new(AtomicUsize::new(0));
        let (counter, first) = (issued.clone(), brief());
        let expiry = time::now() + Duration::from_secs(2);
        let login = Login::token_from(move || match time::now() < expiry {
            true => Ok(first.clone()),
            false => {
                counter.fetch_add(1, Ordering::Relaxed);
                Ok(token("root"))
            }
        });
        let config = ClientConfig {
            login: Some(login),
            tls: Some(connector.clone()),
            follow_steering,
            ..ClientConfig::default()
        };
        let client = Client::new(&format!("pulsar+ssl://{proxy}"), config).unwrap();
        let producer = client
            .producer(TOPIC, ProducerOptions::default())
            .await
            .unwrap();
        // One challenge comes from the broker of its lookups, and one from its topic's.
        let challenged = async {
            while issued.load(Ordering::Relaxed) < 2 {
                time::sleep(Duration::from_millis(50)).await;
            }
        };
        patiently("two challenges", challenged).await;
        // These need further brokers, which the first token would not satisfy.
        for index in 0..8 {
            let topic = format!("{TOPIC}{index}");
            let later = client
                .producer(&topic, ProducerOptions::default())
                .await
                .unwrap();
            later.publish(&Outgoing::new("new")).await.unwrap();
        }
        producer.publish(&Outgoing::new("old")).await.unwrap();
        client.close().await;
    };
    run(async {
        let both = futures::future::join(outlive_a_token(true), outlive_a_token(false));
        patiently("new tokens", both).await
    });

    assert!(matches!(unrenewed.receive(), Command::ProducerSuccess(_)));
    assert!(matches!(unrenewed.receive(), Command::Error(it) if it.message.contains("expired")));
}
