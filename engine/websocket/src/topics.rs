//! The topics that a session names, and the partitions that they have now.

use futures::{StreamExt, TryStreamExt};
use geminga_broker::{Domain, NamespaceName, TopicName};
use geminga_netproto::client::Client;

use crate::Refusal;

/// Plain topics and partitions of one session, which looks at each in every turn.
const PARTS_MAX: usize = 1024;

const OPENED_AT_ONCE: usize = 32;

#[derive(Clone)]
pub(crate) enum Topics {
    Listed(Vec<TopicName>),
    Matching {
        domain: Domain,
        namespace: NamespaceName,
        /// For the name within the namespace.
        pattern: String,
    },
}

impl Topics {
    pub fn listed(names: &str) -> Result<Self, Refusal> {
        let topics = names.split(',').map(TopicName::parse);
        Ok(Self::Listed(topics.collect::<Result<_, _>>()?))
    }

    /// `text` is written like a topic's name, with a regular expression as its last part.
    pub fn matching(text: &str) -> Result<Self, Refusal> {
        let (sample, pattern) = match text.rsplit_once('/') {
            Some((namespace, pattern)) => (format!("{namespace}/topic"), pattern),
            None => ("topic".to_owned(), text),
        };
        let sample = TopicName::parse(&sample)?;
        Ok(Self::Matching {
            domain: sample.domain(),
            namespace: sample.namespace(),
            pattern: pattern.to_owned(),
        })
    }

    pub fn are_persistent(&self) -> bool {
        match self {
            Self::Listed(topics) => topics.iter().all(TopicName::is_persistent),
            Self::Matching { domain, .. } => *domain == Domain::Persistent,
        }
    }

    /// Each topic's partitions are in their order.
    pub async fn parts(&self, client: &Client) -> Result<Vec<TopicName>, Refusal> {
        let mut parts = Vec::new();
        let mut add = |part: TopicName| {
            if !parts.contains(&part) {
                parts.push(part);
            }
            (parts.len() <= PARTS_MAX).then_some(()).ok_or_else(|| {
                Refusal::invalid(format!("A session has at most {PARTS_MAX} partitions"))
            })
        };
        match self {
            Self::Listed(topics) => {
                for topic in topics {
                    let partitions = client.partitions(&topic.to_string()).await?;
                    topic.parts(partitions).try_for_each(&mut add)?;
                }
            }
            Self::Matching {
                domain,
                namespace,
                pattern,
            } => {
                let (namespace, whole) =
                    (namespace.to_string(), format!("[^/]*/[^/]*/({pattern})"));
                let names = client.topics_matching(&namespace, &whole).await?;
                let reason = "topicsPattern must end in a regular expression of under 1,000 bytes";
                for name in names.ok_or_else(|| Refusal::invalid(reason))? {
                    let part = TopicName::parse(&name)?;
                    if part.domain() == *domain {
                        add(part)?;
                    }
                }
            }
        }
        Ok(parts)
    }
}

pub(crate) fn partition_of(part: &TopicName) -> Option<u32> {
    part.as_partition().map(|(_, index)| index)
}

/// Several at a time, with the results in the order of `parts`.
pub(crate) async fn open_each<T, F: Future<Output = Result<T, Refusal>>>(
    parts: impl IntoIterator<Item = TopicName>,
    open: impl Fn(TopicName) -> F,
) -> Result<Vec<T>, Refusal> {
    let openings = futures::stream::iter(parts).map(open);
    openings.buffered(OPENED_AT_ONCE).try_collect().await
}
