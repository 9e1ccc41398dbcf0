//! `geminga admin clusters`.

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::Method;

use super::Node;
use super::names::encoded;
use crate::answer::Answer;

const ROUTE: &str = "/admin/v2/clusters";
const PLUGINS: &str = "org.apache.pulsar.client.impl.auth";

/// What people are shown of a record, which leaves out its credentials.
const SHOWN: [(&str, &str); 7] = [
    ("Admin URL", "serviceUrl"),
    ("Broker URL", "brokerServiceUrl"),
    ("Admin URL with TLS", "serviceUrlTls"),
    ("Broker URL with TLS", "brokerServiceUrlTls"),
    ("Trusted CAs", "brokerClientTrustCertsFilePath"),
    ("Certificate", "brokerClientCertificateFilePath"),
    ("Authentication", "authenticationPlugin"),
];

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the clusters' names
    List,
    /// Show how a cluster is reached
    Get { cluster: String },
    /// Describe another cluster, so that topics can be replicated to it
    Create(Record),
    /// Replace all that is known of a cluster
    Update(Record),
    /// Forget a cluster that nothing is replicated to
    Delete { cluster: String },
}

#[derive(clap::Args)]
pub(super) struct Record {
    /// The name that it gives itself
    cluster: String,
    /// Its brokers: pulsar://HOST:PORT[,HOST:PORT...], or pulsar+ssl:// or pulsar+quic://
    #[arg(long, value_name = "URL")]
    broker_url: String,
    /// Its HTTP ports, through which partitioned topics are created: http://HOST:PORT[,...] or https://
    #[arg(long, value_name = "URL")]
    service_url: Option<String>,
    /// A file on each of this cluster's brokers, with the token to show it
    #[arg(long, value_name = "PATH")]
    link_token_file: Option<String>,
    /// Likewise, the CAs to trust, as PEM [default: the system's]
    #[arg(long, value_name = "PATH")]
    link_ca_file: Option<String>,
    /// Likewise, a client certificate. Without a token, it names the role
    #[arg(long, value_name = "PATH", requires = "link_key_file")]
    link_cert_file: Option<String>,
    /// Likewise, the certificate's key
    #[arg(long, value_name = "PATH", requires = "link_cert_file")]
    link_key_file: Option<String>,
}

impl Record {
    /// As Pulsar's `ClusterData`.
    fn body(&self) -> Result<Value> {
        let is_secure = self.broker_url.trim().starts_with("pulsar+");
        let is_https = (self.service_url.iter()).any(|url| url.trim().starts_with("https:"));
        anyhow::ensure!(
            !is_secure || is_https || self.service_url.is_none(),
            "the link is encrypted, so --service-url must start with https://"
        );
        let tls = |is_secure| if is_secure { "Tls" } else { "" };
        let plugin = match (&self.link_token_file, &self.link_cert_file) {
            (Some(_), _) => Some("AuthenticationToken"),
            (None, Some(_)) => Some("AuthenticationTls"),
            (None, None) => None,
        };
        Ok(json!({
            format!("brokerServiceUrl{}", tls(is_secure)): self.broker_url,
            format!("serviceUrl{}", tls(is_https)): self.service_url,
            "brokerClientTlsEnabled": is_secure,
            "brokerClientTrustCertsFilePath": self.link_ca_file,
            "brokerClientCertificateFilePath": self.link_cert_file,
            "brokerClientKeyFilePath": self.link_key_file,
            "authenticationPlugin": plugin.map(|class| format!("{PLUGINS}.{class}")),
            "authenticationParameters": self.link_token_file.as_ref().map(|it| format!("file://{it}")),
        }))
    }
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    let path = |cluster: &str| format!("{ROUTE}/{}", encoded(cluster));
    Ok(match command {
        Command::List => Answer::names(&node.get(ROUTE)?),
        Command::Get { cluster } => {
            let record = node.get(&path(&cluster))?;
            let set = |(label, field)| Some((label, record.get(field)?.clone()));
            Answer::new(&record).fields(SHOWN.into_iter().filter_map(set))
        }
        Command::Create(record) => {
            node.send(Method::PUT, &path(&record.cluster), &record.body()?)?;
            Answer::done(format!("Created the cluster {}.", record.cluster))
        }
        Command::Update(record) => {
            node.send(Method::POST, &path(&record.cluster), &record.body()?)?;
            Answer::done(format!("Updated the cluster {}.", record.cluster))
        }
        Command::Delete { cluster } => {
            node.ask(Method::DELETE, &path(&cluster))?;
            Answer::done(format!("Deleted the cluster {cluster}."))
        }
    })
}
