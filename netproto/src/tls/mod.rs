//! TLS on a shard's sockets, and the files of certificates and keys behind it.
//!
//! A [`Connector`] or [`accept`] turns a socket into a [`TlsStream`]. A [`Channel`] is either kind,
//! and can move to another shard after its handshake.

mod channel;
mod client;
mod error;
pub(crate) mod files;
mod legacy;
pub mod pem;
mod ports;
mod renewal;
mod server;
mod stream;
pub(crate) mod verify;

use std::sync::{Arc, LazyLock};

use rustls::CipherSuite;
use rustls::crypto::{CryptoProvider, ring};

pub use channel::{Channel, PortableChannel};
pub use client::{ClientFiles, Connector};
pub use error::{Failure, FileError, RECORD_HANDSHAKE, was_read_as_frame};
pub use ports::{Entrance, Ports, Scheme};
pub(crate) use renewal::Renewable;
pub(crate) use server::without_resumption;
pub use server::{Acceptor, ServerFiles, accept};
pub use stream::TlsStream;

/// The ciphers and signatures of every connection.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        // rustls warns that ring has no post-quantum key exchange. It is used for its simple build.
        #[allow(deprecated)]
        let mut provider = ring::default_provider();
        // Quicker than rustls's first choices, and as strong as the key exchange.
        let preferred = [
            CipherSuite::TLS13_AES_128_GCM_SHA256,
            CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
            CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
        ];
        (provider.cipher_suites).sort_by_key(|suite| !preferred.contains(&suite.suite()));
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// A peer's words end up in logs and terminals, where they must stay one line of text.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
