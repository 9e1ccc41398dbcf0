//! The ways to prove a role, and `geminga token`.
