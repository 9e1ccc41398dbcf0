//! What a scrape reads of a subscription and its consumers.
