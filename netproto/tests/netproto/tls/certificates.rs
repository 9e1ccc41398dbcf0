//! Whom a server lets in, what it accepts as its own certificate, and how that is renewed.

use std::os::unix::fs::symlink;

use der::Decode;
use der::asn1::AnyRef;
use geminga_shard::sim;
use rcgen::{ExtendedKeyUsagePurpose, date_time_ymd};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::version::{TLS12, TLS13};

use super::*;
use crate::peer::authority::section;

/// The client's certificate as the server has it, or why there is no connection.
fn admit(connector: &Connector, acceptor: &Acceptor) -> Result<Option<Bytes>, String> {
    sim::run(1, async {
        let (client, server) = shake_hands(connector, acceptor, &pool()).await;
        let server = server.map_err(|error| error.to_string())?;
        client.unwrap();
        Ok(server.certificate())
    })
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, impl ToString>, cause: &str) {
    let error = outcome.err().expect("it succeeded").to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn a_certificate_may_be_optional_but_a_bad_one_is_never_let_in() {
    let (ca, other) = (Authority::new("east"), Authority::new("west"));
    let intermediate = ca.intermediate();
    let trusting = |files| Files {
        ca: ca.pem(),
        ..files
    };
    let chained = |mut files: Files| {
        files.certificate += &intermediate.pem();
        trusting(files)
    };
    let expired = ca.issue_with(|params| params.not_after = date_time_ymd(2001, 1, 1));
    let for_server = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let stolen = |files| Files {
        key: ca.issue().key,
        ..files
    };
    let good = [
        ca.issue(),
        ca.as_version_1(ca.issue()),
        chained(intermediate.issue()),
        chained(intermediate.as_version_1(intermediate.issue())),
    ];
    let bad = [
        (trusting(other.issue()), "UnknownIssuer"),
        (trusting(other.as_version_1(other.issue())), "UnknownIssuer"),
        (other.as_version_1(ca.issue()), "BadSignature"),
        (expired.clone(), "expired"),
        (ca.as_version_1(expired), "Expired"),
        (
            ca.issue_with(|params| params.extended_key_usages = for_server),
            "extended key usage",
        ),
        (stolen(ca.issue()), "BadSignature"),
        (stolen(ca.as_version_1(ca.issue())), "BadSignature"),
    ];
    for is_required in [false, true] {
        let acceptor = acceptor(&ca.issue(), is_required).unwrap();
        match is_required {
            true => assert_fails(admit(&anonymous(&ca), &acceptor), "no certificates"),
            false => assert_eq!(admit(&anonymous(&ca), &acceptor), Ok(None)),
        }
        for version in [&TLS12, &TLS13] {
            for files in &good {
                let shown = admit(&showing(files, version), &acceptor).unwrap().unwrap();
                let dir = TempDir::new().unwrap();
                assert_eq!(
                    shown,
                    *tls::pem::certificates(&files.save(&dir)[1]).unwrap()[0]
                );
            }
            for (files, cause) in &bad {
                assert_fails(admit(&showing(files, version), &acceptor), cause);
            }
        }
    }
}

#[test]
fn a_server_certificate_that_no_client_would_accept_is_named_with_its_fault() {
    let ca = Authority::new("east");
    let (good, for_client) = (ca.issue(), vec![ExtendedKeyUsagePurpose::ClientAuth]);
    let swapped = Files {
        certificate: good.key.clone(),
        key: good.certificate.clone(),
        ..good.clone()
    };
    let mut reversed = good.clone();
    reversed.certificate.insert_str(0, &ca.pem());
    let mut damaged = good.clone();
    damaged.certificate = section("CERTIFICATE", &[0; 3]);
    for (files, cause) in [
        (
            swapped,
            "node.pem as the server's certificate: it holds no certificate, but a section marked PRIVATE KEY",
        ),
        (
            reversed,
            "node.key as the server's key: it does not belong to the first",
        ),
        (damaged, "first certificate is damaged"),
        (
            ca.issue_with(|it| it.not_after = date_time_ymd(2001, 1, 1)),
            "expired",
        ),
        (
            ca.issue_with(|it| it.not_before = date_time_ymd(4001, 1, 1)),
            "clock",
        ),
        (
            ca.issue_with(|it| it.extended_key_usages = for_client),
            "lacks serverAuth",
        ),
    ] {
        assert_fails(acceptor(&files, false), cause);
    }
    acceptor(&ca.as_version_1(good), false).unwrap();
}

#[test]
fn an_elliptic_key_may_be_in_sec1_form_behind_its_parameters() {
    let ca = Authority::new("east");
    let mut files = ca.issue();
    let wrapped = PrivatePkcs8KeyDer::from_pem_slice(files.key.as_bytes()).unwrap();
    let [_, _, sec1] = <[AnyRef; 3]>::from_der(wrapped.secret_pkcs8_der()).unwrap();
    files.key = section("EC PARAMETERS", b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07")
        + &section("EC PRIVATE KEY", sec1.value());
    assert_eq!(
        admit(&anonymous(&ca), &acceptor(&files, false).unwrap()),
        Ok(None)
    );
}

#[test]
fn a_renewal_waits_for_a_whole_pair_and_follows_a_swapped_link() {
    let authorities = ["first", "second", "third"].map(Authority::new);
    let (volume, dirs) = (
        TempDir::new().unwrap(),
        [(); 2].map(|()| TempDir::new().unwrap()),
    );
    let link = volume.path().join("..data");
    let [_, certificate, key] = authorities[0].issue().save(&dirs[0]);
    symlink(&dirs[0], &link).unwrap();
    let acceptor = acceptor_in(&link, false).unwrap();
    let issuer_after = |looks| {
        (0..looks).for_each(|_| acceptor.renew());
        let trusted = |ca| admit(&anonymous(ca), &acceptor).is_ok();
        authorities.iter().position(trusted).unwrap()
    };

    let second = authorities[1].issue();
    for unfinished in ["", &second.certificate[..200], &second.certificate] {
        std::fs::write(&certificate, unfinished).unwrap();
        assert_eq!(issuer_after(3), 0);
    }
    std::fs::remove_file(&key).unwrap();
    assert_eq!(issuer_after(3), 0);
    std::fs::write(&key, &second.key).unwrap();
    assert_eq!([1, 1].map(issuer_after), [0, 1]);

    let third = authorities[2].issue();
    third.save(&dirs[1]);
    let next = volume.path().join("..data_tmp");
    symlink(&dirs[1], &next).unwrap();
    std::fs::rename(next, &link).unwrap();
    assert_eq!(issuer_after(2), 2);
    assert!(
        admit(&showing(&third, &TLS13), &acceptor)
            .unwrap()
            .is_some()
    );
    let former = Files {
        ca: third.ca,
        ..second
    };
    assert_fails(admit(&showing(&former, &TLS13), &acceptor), "UnknownIssuer");
}
