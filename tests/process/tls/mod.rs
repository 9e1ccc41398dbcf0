//! TLS on the client, HTTP and peer ports.
