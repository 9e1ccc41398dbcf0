//! Claiming ports, and saying what to do about one that cannot be had.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use geminga_netproto::peer::Transport;

use crate::config::{Keys, Membership, Roles};

/// The kernel closes a killed process's io_uring, and so its listener, some time after the process
/// has gone. A restart that follows at once must outwait that.
const PORT_PATIENCE: Duration = Duration::from_secs(1);

/// Only trials: shards open the real ports, once storage has been replayed.
pub(crate) fn try_ports(
    keys: &Keys,
    roles: Roles,
    membership: Option<&Membership>,
    shards: usize,
) -> Result<()> {
    let at = |port| SocketAddr::new(keys.bind.0, port);
    if roles.broker || roles.proxy {
        if !keys.tls.only {
            listen(at(keys.port), "--port", TcpListener::bind)?;
        }
        if keys.tls.is_on() {
            listen(at(keys.tls.port()), "tls.port", TcpListener::bind)?;
        }
        if keys.tls.quic {
            listen(at(keys.tls.port()), "tls.port", UdpSocket::bind)?;
        }
        let count = keys.shard_port_count(shards);
        let ports =
            (keys.shard_port_base.into_iter()).flat_map(|base| (base..=u16::MAX).take(count));
        for (index, port) in ports.enumerate() {
            listen(at(port), "--shard-port-base", TcpListener::bind)?;
            if keys.tls.quic && index + shards >= count {
                listen(at(port), "--shard-port-base", UdpSocket::bind)?;
            }
        }
    }
    match membership.filter(|_| !roles.proxy) {
        Some(Membership {
            transport: Transport::Tcp | Transport::Tls(_),
            peer_port,
            ..
        }) => drop(listen(at(*peer_port), "--peer-port", TcpListener::bind)?),
        Some(Membership { peer_port, .. }) => {
            drop(listen(at(*peer_port), "--peer-port", UdpSocket::bind)?)
        }
        None => {}
    }
    Ok(())
}

pub(crate) fn listen<T>(
    address: SocketAddr,
    flag: &str,
    bind: fn(SocketAddr) -> io::Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + PORT_PATIENCE;
    loop {
        match bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            bound => return bound.map_err(|error| cannot_listen(address, flag, error)),
        }
    }
}

/// Says what to do about a port that `flag` chose.
pub(crate) fn cannot_listen(address: SocketAddr, flag: &str, error: io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        ErrorKind::AddrInUse => {
            format!("the port is in use; stop what is using it, or choose another with {flag}")
        }
        ErrorKind::PermissionDenied => {
            format!("permission denied; choose a port above 1023 with {flag}")
        }
        ErrorKind::AddrNotAvailable => {
            "this machine has no such address; choose one of its own with --bind".to_owned()
        }
        _ => error.to_string(),
    };
    anyhow!("cannot listen on {address}: {advice}")
}
