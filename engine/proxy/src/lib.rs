//! The proxy role: one address in front of a cluster.
