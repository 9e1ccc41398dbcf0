//! Reaching a cluster's metadata store, for the tools that go round its brokers.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use geminga_coord::{MetadataUrl, Opened, etcd, zookeeper};
use geminga_netproto::peer::{Credentials, Identity, Quic, Transport};

const PEERS: &str = "For a cluster with certificates between its nodes";
const ETCD: &str = "For an etcd with TLS or users";
const ZOOKEEPER: &str = "For a store in ZooKeeper that has a password";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Encrypted {
    Quic,
    Tls,
}

#[derive(clap::Args)]
#[group(id = "store")]
pub struct Args {
    /// The cluster's metadata store: coord://HOST:PEER_PORT[,...], etcd://HOST:PORT[,...] or
    /// zk://HOST:PORT[,...][/PATH]
    #[arg(long, value_name = "URL")]
    pub metadata: MetadataUrl,
    /// The cluster's name
    #[arg(long, value_name = "NAME", default_value = "standalone")]
    cluster_name: String,

    /// The cluster's CA, as a PEM file
    #[arg(long, value_name = "FILE", help_heading = PEERS, requires_all = ["cert_file", "key_file"])]
    ca_file: Option<PathBuf>,
    /// A certificate from that CA, such as a node's
    #[arg(long, value_name = "FILE", help_heading = PEERS, requires = "ca_file")]
    cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", help_heading = PEERS, requires = "ca_file")]
    key_file: Option<PathBuf>,
    /// As the nodes have peer.transport
    #[arg(long, value_enum, default_value = "quic", help_heading = PEERS, requires = "ca_file")]
    transport: Encrypted,

    /// As the nodes have etcd.ca_file
    #[arg(long, value_name = "FILE", help_heading = ETCD)]
    etcd_ca_file: Option<PathBuf>,
    /// As the nodes have etcd.cert_file
    #[arg(long, value_name = "FILE", help_heading = ETCD)]
    etcd_cert_file: Option<PathBuf>,
    /// As the nodes have etcd.key_file
    #[arg(long, value_name = "FILE", help_heading = ETCD)]
    etcd_key_file: Option<PathBuf>,
    /// As the nodes have etcd.user
    #[arg(long, value_name = "NAME", help_heading = ETCD)]
    etcd_user: Option<String>,
    /// As the nodes have etcd.password_file
    #[arg(long, value_name = "FILE", help_heading = ETCD)]
    etcd_password_file: Option<PathBuf>,

    /// As the nodes have zookeeper.user
    #[arg(long, value_name = "NAME", help_heading = ZOOKEEPER)]
    zookeeper_user: Option<String>,
    /// As the nodes have zookeeper.password_file
    #[arg(long, value_name = "FILE", help_heading = ZOOKEEPER)]
    zookeeper_password_file: Option<PathBuf>,
}

impl Args {
    /// The calling shard goes on to drive the connection.
    pub fn connect(&self) -> Result<Opened> {
        let (url, etcd, zookeeper) = (&self.metadata, self.etcd(), self.zookeeper());
        ensure!(
            !etcd.is_set() || matches!(url, MetadataUrl::Etcd(_)),
            "the --etcd flags need --metadata etcd://..."
        );
        ensure!(
            !zookeeper.is_set() || matches!(url, MetadataUrl::ZooKeeper(..)),
            "the --zookeeper flags need --metadata zk://..."
        );
        url.connect(&self.cluster_name, || self.transport(), &etcd, &zookeeper)
    }

    /// That of a stranger, who has yet to learn the cluster's id.
    pub fn identity(&self) -> Identity {
        Identity {
            cluster_name: self.cluster_name.clone(),
            cluster_id: None,
        }
    }

    pub fn transport(&self) -> Result<Transport> {
        let (Some(ca), Some(certificate), Some(key)) =
            (&self.ca_file, &self.cert_file, &self.key_file)
        else {
            return Ok(Transport::Tcp);
        };
        let credentials = Credentials::load(ca, certificate, key)?;
        Ok(match self.transport {
            Encrypted::Quic => Transport::Quic(Quic {
                credentials,
                first_shard_port: None,
            }),
            Encrypted::Tls => Transport::Tls(credentials),
        })
    }

    fn zookeeper(&self) -> zookeeper::Config {
        zookeeper::Config {
            user: self.zookeeper_user.clone(),
            password_file: self.zookeeper_password_file.clone(),
        }
    }

    fn etcd(&self) -> etcd::Config {
        etcd::Config {
            ca_file: self.etcd_ca_file.clone(),
            cert_file: self.etcd_cert_file.clone(),
            key_file: self.etcd_key_file.clone(),
            user: self.etcd_user.clone(),
            password_file: self.etcd_password_file.clone(),
        }
    }
}
