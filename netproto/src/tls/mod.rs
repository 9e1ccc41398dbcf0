//! TLS on a shard's sockets.
