//! Opening a connection to a broker's HTTP port, as another node.

use axum::BoxError;
use axum::body::Body;
use geminga_broker::Member;
use geminga_netproto::tls::Connector;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// Nodes that know each other by certificates do so here too, on either port.
pub async fn dial(
    broker: &Member,
    as_node: Option<Connector>,
) -> Result<SendRequest<Body>, BoxError> {
    let (host, ports) = (broker.host(), broker.http_ports());
    let port = ports
        .tls
        .filter(|_| as_node.is_some())
        .unwrap_or(ports.first);
    let stream = TcpStream::connect(format!("{host}:{port}")).await?;
    stream.set_nodelay(true)?;
    match as_node {
        Some(connector) => {
            let connector = TlsConnector::from(connector.config());
            begin(
                connector
                    .connect(Connector::server_name(host)?, stream)
                    .await?,
            )
            .await
        }
        None => begin(stream).await,
    }
}

async fn begin(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Body>, BoxError> {
    // Answers are passed on, and Java's admin client finds one header only as the broker spelt it.
    let mut http = http1::Builder::new();
    http.preserve_header_case(true);
    let (sender, connection) = http.handshake(TokioIo::new(stream)).await?;
    // It ends with the sender and the last answer.
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
