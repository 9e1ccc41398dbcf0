//! Rates and quotas, set over HTTP.
