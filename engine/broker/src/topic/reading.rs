//! What a scrape reads of a topic.

use super::Topic;

#[derive(Default)]
pub(super) struct Reported {}

impl Topic {
    pub(super) fn report_counts(&self) {
        let Reported {} = self.reported;
    }
}
