//! `geminga consume`: prints a topic's messages, and acknowledges each once it has been printed.

mod feed;
mod line;
mod output;
mod printer;
mod schemas;
mod stored;

use std::num::NonZeroU64;

use geminga_netproto::client::{ConsumerOptions, Start, SubType};

use self::feed::Feed;
use self::printer::Printer;
use self::schemas::Schemas;
pub(crate) use self::stored::print_stored;
use crate::Target;

/// Messages fetched ahead, over all partitions.
const PREFETCH_MESSAGES: u64 = 200;

#[derive(clap::Args)]
pub struct ConsumeArgs {
    #[command(flatten)]
    target: Target,
    /// A durable subscription, which remembers what was printed [default: read and leave no trace]
    #[arg(short, long, value_name = "NAME")]
    subscription: Option<String>,
    /// How the subscription is shared with other consumers
    #[arg(
        short = 't',
        long = "type",
        value_name = "TYPE",
        value_enum,
        default_value = "exclusive",
        requires = "subscription"
    )]
    sharing: Sharing,
    /// Where to begin, unless the subscription exists already
    #[arg(long, value_enum, default_value = "earliest")]
    from: Beginning,
    /// Stop after this many messages [default: wait for more until interrupted]
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// As far as the topic is compacted, print only each key's latest message
    #[arg(long)]
    compacted: bool,
    #[command(flatten)]
    style: Style,
}

#[derive(Clone, Copy, clap::Args)]
struct Style {
    /// Print payloads as they are, whatever their schema, and even if they are encrypted
    #[arg(long)]
    raw: bool,
    /// Print a JSON object for each message, with its id, time, key and properties
    #[arg(long)]
    json: bool,
    /// Report a message that cannot be read, leave it unacknowledged, and go on
    #[arg(long)]
    keep_going: bool,
    /// Read INT16, INT32 and INT64 values as the Go client writes them
    #[arg(long, conflicts_with = "raw")]
    little_endian: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sharing {
    Exclusive,
    Failover,
    Shared,
    KeyShared,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Beginning {
    Earliest,
    Latest,
}

pub fn consume(args: ConsumeArgs) -> anyhow::Result<()> {
    geminga_shard::block_on(async {
        let (client, partitions) = args.target.open().await?;
        let left = args.count.map_or(u64::MAX, NonZeroU64::get);
        let options = ConsumerOptions {
            permits: PREFETCH_MESSAGES
                .div_ceil(partitions.len() as u64)
                .min(left) as u32,
            read_compacted: args.compacted,
            ..args.options()
        };
        let mut feeds = Vec::new();
        for topic in partitions {
            feeds.push(Feed::open(client.clone(), topic, options.clone()).await?);
        }
        let schemas = Schemas::new(client, args.target.topic, args.style.little_endian);
        Printer::new(feeds, schemas, args.style, left)?.run().await
    })?
}

impl ConsumeArgs {
    fn options(&self) -> ConsumerOptions {
        let start = match self.from {
            Beginning::Earliest => Start::Earliest,
            Beginning::Latest => Start::Latest,
        };
        let Some(name) = &self.subscription else {
            return ConsumerOptions::reader(start);
        };
        ConsumerOptions {
            kind: match self.sharing {
                Sharing::Exclusive => SubType::Exclusive,
                Sharing::Failover => SubType::Failover,
                Sharing::Shared => SubType::Shared,
                Sharing::KeyShared => SubType::KeyShared,
            },
            start,
            ..ConsumerOptions::new(name)
        }
    }
}
