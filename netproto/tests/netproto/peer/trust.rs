//! Trust in both directions, over TLS and QUIC alike.

use geminga_netproto::peer::{Credentials, Quic};
use geminga_netproto::tls::{ClientFiles, Connector};
use geminga_shard::net::Stream;
use geminga_shard::{Budget, BufferPool};
use rcgen::ExtendedKeyUsagePurpose;
use tempfile::TempDir;

use super::authority::{Authority, Files};
use super::contract::{Node, on_real_shards};
use super::*;
use crate::tls::receive;

type Carrier = fn(Credentials) -> Transport;

const CARRIERS: [Carrier; 2] = [Transport::Tls, |credentials| {
    Transport::Quic(Quic {
        credentials,
        first_shard_port: None,
    })
}];

fn on_both(files: &Files, test: impl AsyncFn(Node, &dyn Fn(&Files) -> Dialer)) {
    for carrier in CARRIERS {
        let dialer = |files: &Files| Dialer::new(east(), carrier(files.load().unwrap()), pool());
        on_real_shards(carrier(files.load().unwrap()), async |node| {
            test(node, &dialer).await
        });
    }
}

async fn assert_distrust(node: &Node, dialer: Dialer, expected: &[&str]) {
    match dialer.dial(&node.address, bookie(0)).await.err() {
        Some(error @ PeerError::Untrusted(_)) => {
            assert!(
                expected.iter().all(|it| error.to_string().contains(it)),
                "{error}"
            );
        }
        other => panic!("not refused by TLS: {other:?}"),
    }
}

#[test]
fn each_side_refuses_a_certificate_from_another_ca() {
    let (ours, theirs) = (Authority::new("east"), Authority::new("west"));
    on_both(&ours.issue(), async |node, dialer| {
        let mut stranger = theirs.issue();
        assert_distrust(
            &node,
            dialer(&stranger),
            &["this node does not trust the peer"],
        )
        .await;
        stranger.ca += &ours.pem();
        assert_distrust(
            &node,
            dialer(&stranger),
            &["the peer does not trust this node"],
        )
        .await;
        assert_echoes(&mut greeted(&dialer(&ours.issue()), &node.address, 0).await).await;
    });
}

#[test]
fn a_certificate_must_name_the_host_that_was_dialled() {
    let files = Authority::new("east").issue_with(|params| params.subject_alt_names.truncate(1));
    on_both(&files, async |node, dialer| {
        assert_distrust(&node, dialer(&files), &["127.0.0.1", "localhost"]).await;
        let by_name = node.address.replace("127.0.0.1", "localhost");
        assert_echoes(&mut greeted(&node.dialer(east()), &by_name, 1).await).await;
    });
}

#[test]
fn nodes_of_an_old_and_a_new_ca_connect_while_they_trust_both() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let intermediate = new.intermediate();
    let (mut listener, mut newcomer) = (old.issue(), intermediate.issue());
    newcomer.certificate += &intermediate.pem();
    listener.ca += &new.pem();
    newcomer.ca = listener.ca.clone();
    on_both(&listener, async |node, dialer| {
        assert_echoes(&mut greeted(&dialer(&newcomer), &node.address, 2).await).await;
    });
}

#[test]
fn both_sides_take_up_a_new_ca_while_they_run() {
    let (old, new) = (Authority::new("old").issue(), Authority::new("new").issue());
    for carrier in CARRIERS {
        let dirs = [(); 2].map(|()| TempDir::new().unwrap());
        let [listening, dialling] = dirs.each_ref().map(|dir| {
            let [ca, certificate, key] = old.save(dir);
            Credentials::load(&ca, &certificate, &key).unwrap()
        });
        let renew = |credentials: &Credentials, dir| {
            new.save(dir);
            (0..2).for_each(|_| credentials.renew());
        };
        on_real_shards(carrier(listening.clone()), async |node| {
            let dialer = Dialer::new(east(), carrier(dialling.clone()), pool());
            let mut earlier = greeted(&dialer, &node.address, 1).await;
            renew(&listening, &dirs[0]);
            assert_distrust(&node, dialer.clone(), &["does not trust the peer"]).await;
            renew(&dialling, &dirs[1]);
            assert_echoes(&mut greeted(&dialer, &node.address, 1).await).await;
            assert_echoes(&mut earlier).await;
        });
    }
}

#[test]
fn a_clients_certificate_from_the_clusters_ca_does_not_pass_for_a_nodes() {
    let ca = Authority::new("east");
    let for_client = vec![ExtendedKeyUsagePurpose::ClientAuth];
    let client = ca.issue_with(|params| params.extended_key_usages = for_client);
    on_real_shards(ca.issue().over_tcp(), async |node| {
        let greet = async |files: Files| {
            let dir = TempDir::new().unwrap();
            let [ca, certificate, key] = files.save(&dir);
            let connector = Connector::load(&ClientFiles {
                ca: Some(ca),
                identity: Some((certificate, key)),
            });
            let socket = Stream::connect(node.address.parse().unwrap())
                .await
                .unwrap();
            let pool = BufferPool::new(Budget::new(1 << 20));
            let stream = connector
                .unwrap()
                .connect(socket, "localhost", &pool)
                .await?;
            crate::tls::send(
                &stream,
                &[include_bytes!("samples/hello-1.bin").to_vec().into()],
            )
            .await?;
            receive(&stream, 1).await
        };
        greet(ca.issue()).await.unwrap();
        for files in [client, ca.as_version_1(ca.issue())] {
            let error = greet(files).await.unwrap_err().to_string();
            assert!(error.contains("does not accept our certificate"), "{error}");
        }
    });
}

#[test]
fn the_clients_ca_must_not_lie_under_the_clusters() {
    let (ca, dir) = (Authority::new("east"), TempDir::new().unwrap());
    let load = |node: Files, clients: String| {
        let ([ca, certificate, key], path) = (node.save(&dir), dir.path().join("clients.pem"));
        std::fs::write(&path, clients).unwrap();
        Credentials::load_apart_from(Some(&path), &ca, &certificate, &key).map(drop)
    };
    let namesake = Authority::new("east").pem();
    for clients in [
        ca.pem(),
        ca.intermediate().pem(),
        namesake.clone() + &ca.pem(),
    ] {
        let error = load(ca.issue(), clients).unwrap_err().to_string();
        assert!(
            error.contains("clients.pem could pass for a node's"),
            "{error}"
        );
    }
    load(ca.issue(), namesake).unwrap();
    load(ca.intermediate().issue(), ca.pem()).unwrap();
}

#[test]
fn a_dialer_with_another_transport_is_told_of_the_setting() {
    let files = Authority::new("east").issue();
    let (tcp, tls, quic) = (Transport::Tcp, files.over_tcp(), files.transport());
    for (listening, dialling, expected) in [
        (&tcp, &tls, "peer.transport = tls and the other tcp"),
        (&tls, &tcp, "peer.transport = tls and the other tcp"),
        (&quic, &tls, "peer.transport is not tls"),
        (&tls, &quic, "peer.transport is not quic"),
    ] {
        on_real_shards(listening.clone(), async |node| {
            let dialer = Dialer::new(east(), dialling.clone(), pool());
            let error = dialer.dial(&node.address, bookie(0)).await.err().unwrap();
            assert!(error.to_string().contains(expected), "{error}");
        });
    }
}
