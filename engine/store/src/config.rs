//! The `[offload]` table of the configuration.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use documented::DocumentedFields;
use geminga_log::OffloadRules;
use serde::{Deserialize, Serialize};

use crate::location::{Endpoint, Location, Service};

#[derive(Clone, Debug, Deserialize, Serialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where closed ledgers go: `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX`, `az://CONTAINER/PREFIX`
    /// or `file:///DIRECTORY`.
    pub url: Option<Location>,
    /// A server for that bucket other than the cloud's own, as an `https://` or `http://` URL.
    pub endpoint: Option<Endpoint>,
    /// An S3 bucket's region; by default that of AWS's variables, or us-east-1.
    pub region: Option<String>,
    /// The id of an S3 key.
    pub access_key_id: Option<String>,
    /// An Azure storage account.
    pub account: Option<String>,
    /// A file with the secret of `offload.access_key_id`, the key of `offload.account`, or a Google
    /// service account's JSON.
    pub secret_file: Option<PathBuf>,
    /// Whether, without a key, the cloud may be asked for the machine's or the workload's
    /// credentials.
    pub instance_credentials: bool,
    /// The CAs to trust for a store; by default the system's.
    pub ca_file: Option<PathBuf>,
    /// The longest that one request may take.
    pub timeout_seconds: NonZeroU32,
    /// A ledger is cut into objects of about this size, and at most a 32nd of a shard's buffers: 5
    /// MiB with 256 MiB of `memory` a shard.
    pub object_bytes: ByteSize,
    /// The most that one reader of offloaded ledgers has requested or holds. A shard's readers
    /// share about a ninth of its buffers for this.
    pub read_ahead_bytes: ByteSize,
    /// Where no policy is set, each topic keeps this much on the bookies, and older ledgers are
    /// offloaded.
    pub threshold_bytes: Option<ByteSize>,
    /// Where no policy is set, a ledger is offloaded this long after it was closed.
    pub threshold_seconds: Option<u32>,
    /// Where no policy is set, the bookies keep an offloaded ledger for this long.
    pub deletion_lag_seconds: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            url: None,
            endpoint: None,
            region: None,
            access_key_id: None,
            account: None,
            secret_file: None,
            instance_credentials: false,
            ca_file: None,
            timeout_seconds: const { NonZeroU32::new(60).unwrap() },
            object_bytes: ByteSize::mib(8),
            read_ahead_bytes: ByteSize::mib(32),
            threshold_bytes: None,
            threshold_seconds: None,
            deletion_lag_seconds: 4 * 3600,
        }
    }
}

impl Config {
    /// For topics without a policy.
    pub fn rules(&self) -> OffloadRules {
        let time = |seconds: u32| Duration::from_secs(seconds.into());
        OffloadRules {
            threshold_bytes: self.threshold_bytes.map(|size| size.as_u64()),
            threshold_time: self.threshold_seconds.map(time),
            deletion_lag: Some(time(self.deletion_lag_seconds)),
            store: self.url.as_ref().map(|url| url.to_string().into()),
            ..OffloadRules::default()
        }
    }

    /// A message names, in full, each key that it concerns.
    pub fn validate(&self) -> Result<(), String> {
        let service = self.url.as_ref().map(|url| url.service());
        let in_cloud = (service.flatten().is_some(), "of a bucket");
        let is_s3 = (service == Some(Some(Service::S3)), "of the form s3://");
        let is_azure = (service == Some(Some(Service::Azure)), "of the form az://");
        let is_set = (service.is_some(), "to say where ledgers go");
        let needs = [
            ("endpoint", self.endpoint.is_some(), in_cloud),
            ("secret_file", self.secret_file.is_some(), in_cloud),
            ("region", self.region.is_some(), is_s3),
            ("access_key_id", self.access_key_id.is_some(), is_s3),
            ("account", self.account.is_some(), is_azure),
            ("threshold_bytes", self.threshold_bytes.is_some(), is_set),
            (
                "threshold_seconds",
                self.threshold_seconds.is_some(),
                is_set,
            ),
        ];
        for (key, is_given, (is_met, kind)) in needs {
            if is_given && !is_met {
                return Err(format!("offload.{key} needs an offload.url {kind}"));
            }
        }
        if is_s3.0 && self.access_key_id.is_some() != self.secret_file.is_some() {
            return Err("offload.access_key_id and offload.secret_file need each other".into());
        }
        let sizes = ByteSize::kib(4)..=ByteSize::gib(1);
        for (key, size) in [
            ("object_bytes", self.object_bytes),
            ("read_ahead_bytes", self.read_ahead_bytes),
        ] {
            if !sizes.contains(&size) {
                return Err(format!("offload.{key} must be between 4KiB and 1GiB"));
            }
        }
        match &self.region {
            Some(region) if !crate::location::is_name(region) => {
                Err("offload.region must be a name such as eu-west-1".into())
            }
            _ => Ok(()),
        }
    }
}
