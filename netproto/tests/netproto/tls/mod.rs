//! TLS between a client and a server, on the simulated network.

mod certificates;
mod stream;

use std::future::poll_fn;
use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::join;
use geminga_netproto::link::{FrameReader, LinkError, Pipe, SendQueue};
use geminga_netproto::tls::{
    self, Acceptor, ClientFiles, Connector, FileError, ServerFiles, TlsStream,
};
use geminga_shard::net::Stream;
use geminga_shard::{Budget, BufferPool};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, RootCertStore, SupportedProtocolVersion};
use tempfile::TempDir;

use crate::peer::authority::{Authority, Files};
use crate::{accept, listen, pool};

/// Asks clients for a certificate from the CA in `dir`.
fn acceptor_in(dir: &Path, requires_certificate: bool) -> Result<Acceptor, FileError> {
    Acceptor::load(ServerFiles {
        certificate: dir.join("node.pem"),
        key: dir.join("node.key"),
        clients_ca: Some(dir.join("ca.pem")),
        requires_certificate,
    })
}

fn acceptor(files: &Files, requires_certificate: bool) -> Result<Acceptor, FileError> {
    let dir = TempDir::new().unwrap();
    files.save(&dir);
    acceptor_in(dir.path(), requires_certificate)
}

fn anonymous(ca: &Authority) -> Connector {
    let dir = TempDir::new().unwrap();
    let [ca, ..] = ca.issue().save(&dir);
    let files = ClientFiles {
        ca: Some(ca),
        identity: None,
    };
    Connector::load(&files).unwrap()
}

/// Shows any certificate and signs with any key, in one version of TLS.
fn showing(files: &Files, version: &'static SupportedProtocolVersion) -> Connector {
    let dir = TempDir::new().unwrap();
    let [ca, certificate, key] = files.save(&dir);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(tls::pem::certificates(&ca).unwrap());
    let key = tls::provider()
        .key_provider
        .load_private_key(tls::pem::key(&key).unwrap());
    let own = rustls::sign::CertifiedKey::new(
        tls::pem::certificates(&certificate).unwrap(),
        key.unwrap(),
    );
    let config = ClientConfig::builder_with_provider(tls::provider())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(roots)
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
    Arc::new(config).into()
}

/// The client's end and the server's, which uses `pool`.
async fn shake_hands(
    connector: &Connector,
    acceptor: &Acceptor,
    server_pool: &BufferPool,
) -> (io::Result<TlsStream>, io::Result<TlsStream>) {
    let listener = listen();
    let near = Stream::connect(listener.local_addr()).await.unwrap();
    let far = accept(&listener).await;
    join(
        connector.connect(near, "localhost", &pool()),
        tls::accept(acceptor.config(), far, server_pool),
    )
    .await
}

pub async fn send(pipe: &dyn Pipe, frames: &[Bytes]) -> io::Result<()> {
    let mut queue = SendQueue::new(pool());
    for frame in frames {
        queue.push_slice(&(frame.len() as u32).to_be_bytes());
        queue.push_bytes(frame);
    }
    poll_fn(|cx| queue.poll_flush(cx, pipe)).await
}

pub async fn receive(pipe: &dyn Pipe, count: usize) -> Result<Vec<Bytes>, LinkError> {
    let mut reader = FrameReader::new(pool(), Budget::new(1 << 30), 1 << 30);
    let mut frames = Vec::new();
    while frames.len() < count {
        match reader.next_frame()? {
            Some(frame) => frames.push(frame),
            None => poll_fn(|cx| reader.poll_fill(cx, pipe)).await?,
        }
    }
    Ok(frames)
}
