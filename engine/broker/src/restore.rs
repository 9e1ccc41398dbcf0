//! What becomes of a topic's belongings when its log is taken back to a backup.

use geminga_log::Perishables;

/// Other clusters know places in the log by the incarnation in the one, and the other is a cache.
pub const PERISHABLES: Perishables = Perishables {
    notes: &[crate::topic::SNAPSHOTS_NOTE],
    annexes: &[crate::subscription::DELAYS_KIND_PREFIX],
};
