//! How commands reach a server: credentials, certificates and HTTP requests.
