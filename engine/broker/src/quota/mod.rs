//! Rates and quotas.
