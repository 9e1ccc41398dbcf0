//! An etcd that wants TLS, a certificate and a password.

use std::path::{Path, PathBuf};
use std::time::Duration;

use geminga_coord::etcd::{Config, Etcd};
use geminga_coord::{Metadata, MetadataError, Txn};
use geminga_shard::{block_on, time};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use super::cluster::Cluster;
use super::{PATIENCE, answers};
use crate::{applied, contract, hint, text};

/// Writes `ca.pem`, and a `.pem` and a `.key` for `server` and `client`.
fn certify(directory: &Path, host: &str) {
    let write = |name: &str, text| std::fs::write(directory.join(name), text).unwrap();
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    write("ca.pem", ca.pem());
    for name in ["server", "client"] {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new([host.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        write(
            &format!("{name}.pem"),
            params.signed_by(&key, &ca).unwrap().pem(),
        );
        write(&format!("{name}.key"), key.serialize_pem());
    }
}

struct Guarded {
    cluster: Cluster,
    files: TempDir,
}

impl Guarded {
    /// The user `geminga` is no administrator, and may read and write every key. The name in the
    /// client's certificate is no user's.
    async fn start(flags: &[&str]) -> Self {
        let mut cluster = Cluster::plan("etcd", 1, &[&["--bcrypt-cost=4"], flags].concat());
        let files = TempDir::new().unwrap();
        certify(files.path(), cluster.clients[0].split(':').next().unwrap());
        cluster.start_all();
        super::connect(&cluster.clients).await;
        let everything = r#""permType": "READWRITE", "key": "AA==", "range_end": "AA==""#;
        for (route, body) in [
            ("user/add", r#""name": "root", "password": "root""#),
            ("user/grant", r#""user": "root", "role": "root""#),
            ("role/add", r#""name": "keys""#),
            (
                "role/grant",
                &format!(r#""name": "keys", "perm": {{{everything}}}"#),
            ),
            ("user/add", r#""name": "geminga", "password": "first one""#),
            ("user/grant", r#""user": "geminga", "role": "keys""#),
            ("enable", ""),
        ] {
            cluster.post(&format!("auth/{route}"), None, body);
        }
        let guarded = Self { cluster, files };
        guarded.save_password("\u{feff}first one\r\n");
        guarded
    }

    fn turn_tls_on(&mut self) {
        self.cluster.kill(0);
        self.cluster.demand_tls(self.files.path());
        self.cluster.restart(0);
    }

    fn file(&self, name: &str) -> Option<PathBuf> {
        Some(self.files.path().join(name))
    }

    fn save_password(&self, text: &str) {
        std::fs::write(self.file("password").unwrap(), text).unwrap();
    }

    fn with_password(&self) -> Config {
        Config {
            user: Some("geminga".into()),
            password_file: self.file("password"),
            ..Config::default()
        }
    }

    fn with_everything(&self) -> Config {
        Config {
            ca_file: self.file("ca.pem"),
            cert_file: self.file("client.pem"),
            key_file: self.file("client.key"),
            ..self.with_password()
        }
    }

    async fn connect(&self, config: &Config) -> (Etcd, Metadata) {
        let etcd = Etcd::start(&self.cluster.clients, config).unwrap();
        let store = etcd.metadata();
        answers(&store).await;
        (etcd, store)
    }

    async fn refusal(&self, config: &Config) -> MetadataError {
        let etcd = Etcd::start(&self.cluster.clients, config).unwrap();
        etcd.metadata().get("/a").await.unwrap_err()
    }
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn the_contract_holds_over_tls_with_a_password() {
    let run = async {
        let mut guarded = Guarded::start(&[]).await;
        guarded.turn_tls_on();
        let (_etcd, store) = guarded.connect(&guarded.with_everything()).await;
        contract(store).await;

        let elsewhere = TempDir::new().unwrap();
        certify(elsewhere.path(), "localhost");
        let distrustful = Config {
            ca_file: Some(elsewhere.path().join("ca.pem")),
            ..guarded.with_everything()
        };
        let uncertified = Config {
            ca_file: guarded.file("ca.pem"),
            ..guarded.with_password()
        };
        let plain = guarded.with_password();
        let refusals = [&distrustful, &uncertified, &plain].map(|config| guarded.refusal(config));
        let refusals = futures::future::join_all(refusals).await;
        assert!(
            refusals[0].to_string().contains("certificate"),
            "{refusals:?}"
        );
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn a_missing_or_wrong_password_is_final_and_stays_out_of_the_message() {
    let run = async {
        let guarded = Guarded::start(&[]).await;
        guarded.save_password("hunter2");
        for (config, remedy) in [
            (Config::default(), "set etcd.user"),
            (guarded.with_password(), "refuses etcd.user"),
        ] {
            let refusal = guarded.refusal(&config).await;
            let MetadataError::Failed(reason) = refusal else {
                panic!("{refusal:?}");
            };
            assert!(
                reason.contains(remedy) && !reason.contains("hunter2"),
                "{reason}"
            );
        }
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn a_token_that_has_ended_is_replaced_within_the_request() {
    let run = async {
        let guarded = Guarded::start(&["--auth-token-ttl=1"]).await;
        let (_etcd, store) = guarded.connect(&guarded.with_password()).await;
        let lease = store.grant(PATIENCE).await.unwrap();
        // A change of password ends the user's tokens, as their time does.
        let change_password = |password: &str| {
            guarded.save_password(password);
            let body = format!(r#""name": "geminga", "password": "{password}""#);
            let login = guarded.cluster.post(
                "auth/authenticate",
                None,
                r#""name": "root", "password": "root""#,
            );
            let token = login.rsplit('"').nth(1);
            guarded.cluster.post("auth/user/changepw", token, &body);
        };
        change_password("second");
        let mut watch = store.watch("/").await.unwrap();
        change_password("third");
        applied(&store, Txn::new().put("/a", text("1"))).await;
        assert_eq!(hint(&mut watch).await.as_deref(), Some("/a"));
        change_password("fourth");
        assert_eq!(store.renew(lease).await, Ok(true));
        // Using the token would prolong it, so its end cannot be waited for.
        time::sleep(Duration::from_secs(3)).await;
        assert!(store.get("/a").await.unwrap().is_some());
    };
    block_on(run).unwrap();
}

#[test]
fn settings_that_cannot_work_stop_the_start() {
    let files = TempDir::new().unwrap();
    let empty = Some(files.path().join("empty"));
    std::fs::write(files.path().join("empty"), "\n").unwrap();
    let (user, none) = (Some("geminga".to_owned()), Config::default);
    for (config, cause) in [
        (
            Config {
                user: user.clone(),
                ..none()
            },
            "etcd.user and etcd.password_file go together",
        ),
        (
            Config {
                cert_file: empty.clone(),
                key_file: empty.clone(),
                ..none()
            },
            "needs etcd.ca_file",
        ),
        (
            Config {
                ca_file: empty.clone(),
                ..none()
            },
            "it is empty",
        ),
        (
            Config {
                user,
                password_file: empty,
                ..none()
            },
            "one line",
        ),
    ] {
        let error = Etcd::start(&["127.0.0.1:1"], &config)
            .err()
            .expect(cause)
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
}
