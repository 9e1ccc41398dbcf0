//! Pulsar's WebSocket producer, consumer and reader.
