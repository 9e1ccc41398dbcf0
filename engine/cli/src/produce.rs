//! `geminga produce`: publishes arguments or lines, and waits until the broker has stored them.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::future::poll_fn;
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::task::{Context, Poll, ready};

use anyhow::Context as _;
use futures::executor::block_on;
use geminga_broker::java_string_hash;
use geminga_netproto::client::{Client, ClientError, Outgoing, Producer, ProducerOptions};
use geminga_shard::{Budget, Charge, mailbox, random};

use crate::Target;
use crate::lines::Lines;

/// What may be read ahead of the receipts, by count and by size.
const UNCONFIRMED_MAX: usize = 1000;
const UNCONFIRMED_BYTES_MAX: usize = 32 << 20;

#[derive(clap::Args)]
pub struct ProduceArgs {
    #[command(flatten)]
    target: Target,
    /// The messages [default: each line of standard input that is not blank]
    #[arg(value_name = "MESSAGE")]
    messages: Vec<OsString>,
    /// Publish each line of this file that is not blank; - is standard input
    #[arg(short, long, conflicts_with = "messages")]
    file: Option<PathBuf>,
    /// A key for all the messages, which keeps them on one partition and in order
    #[arg(short, long)]
    key: Option<String>,
}

/// A payload, and its share of what may be read ahead.
type Input = anyhow::Result<(Vec<u8>, Charge)>;

enum Source {
    Arguments(Vec<OsString>),
    Text {
        name: String,
        input: Box<dyn Read + Send>,
    },
}

pub fn produce(args: ProduceArgs) -> anyhow::Result<()> {
    let source = Source::choose(args.messages, args.file)?;
    let confirmed = geminga_shard::block_on(async {
        let (client, mut partitions) = args.target.open().await?;
        if let Some(key) = &args.key {
            let index = java_string_hash(key) as usize % partitions.len();
            partitions = vec![partitions.swap_remove(index)];
        }
        let mut producers = Vec::new();
        for partition in &partitions {
            producers.push(open(&client, partition, None).await?);
        }
        let mut pipeline = Pipeline {
            inputs: Some(source.start(producers[0].message_bytes_max())?),
            turn: random::below(producers.len() as u64) as usize,
            awaited_ids: producers.iter().map(Producer::next_sequence_id).collect(),
            producers,
            key: args.key,
            unconfirmed: VecDeque::new(),
            confirmed: 0,
            stopped_by: None,
        };
        match pipeline.run(&client, &partitions).await {
            Ok(()) => Ok(pipeline.confirmed),
            Err(error) => Err(error.context(pipeline.progress())),
        }
    })??;
    // They are stored, whether or not anyone is left to hear it.
    writeln!(io::stdout(), "Published {}.", counted(confirmed)).ok();
    Ok(())
}

fn counted(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

async fn open(client: &Client, partition: &str, name: Option<String>) -> anyhow::Result<Producer> {
    let options = ProducerOptions {
        name,
        outstanding_max: UNCONFIRMED_MAX,
        ..ProducerOptions::default()
    };
    let opened = client.producer(partition, options).await;
    opened.with_context(|| format!("cannot publish to {partition:?}"))
}

impl Source {
    fn choose(messages: Vec<OsString>, file: Option<PathBuf>) -> anyhow::Result<Self> {
        if !messages.is_empty() {
            return Ok(Self::Arguments(messages));
        }
        Ok(match file.filter(|path| path.as_os_str() != "-") {
            Some(path) => Self::Text {
                name: format!("{path:?}"),
                input: Box::new(
                    File::open(&path).with_context(|| format!("cannot open {path:?}"))?,
                ),
            },
            None => {
                if io::stdin().is_terminal() {
                    eprintln!("Type one message a line, and end with Ctrl-D.");
                }
                Self::Text {
                    name: "standard input".into(),
                    input: Box::new(io::stdin()),
                }
            }
        })
    }

    /// Reads on a thread of its own, so that the connection stays alive while input is awaited.
    fn start(self, message_bytes_max: usize) -> io::Result<mailbox::Receiver<Input>> {
        let (sender, receiver) = mailbox::channel(UNCONFIRMED_MAX);
        std::thread::Builder::new()
            .name("input".into())
            .spawn(move || {
                let budget = Budget::new(UNCONFIRMED_BYTES_MAX);
                for payload in self.payloads(message_bytes_max) {
                    let failed = payload.is_err();
                    let input = payload.map(|payload| {
                        let charge = block_on(budget.acquire(payload.len()));
                        (payload, charge)
                    });
                    if block_on(sender.send(input)).is_err() || failed {
                        break;
                    }
                }
            })?;
        Ok(receiver)
    }

    fn payloads(self, bytes_max: usize) -> Box<dyn Iterator<Item = anyhow::Result<Vec<u8>>>> {
        match self {
            Self::Arguments(messages) => Box::new(
                messages
                    .into_iter()
                    .map(|text| Ok(text.into_encoded_bytes())),
            ),
            Self::Text { name, input } => {
                let mut lines = Lines::new(BufReader::new(input), bytes_max);
                Box::new(std::iter::from_fn(move || {
                    lines
                        .next()
                        .with_context(|| format!("cannot read {name}"))
                        .transpose()
                }))
            }
        }
    }
}

fn offer(producer: &Producer, message: &Outgoing) -> Result<(), ClientError> {
    match producer.send(message) {
        // That shows again in the place of its receipt.
        Ok(_) | Err(ClientError::ClosedByBroker) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Deals messages to the producers in turn, and takes their receipts in the same order.
struct Pipeline {
    /// `None` once nothing more is to be sent.
    inputs: Option<mailbox::Receiver<Input>>,
    producers: Vec<Producer>,
    /// For each producer, the sequence id of its next receipt.
    awaited_ids: Vec<u64>,
    key: Option<String>,
    turn: usize,
    /// Each message that has no receipt yet, with its producer.
    unconfirmed: VecDeque<(usize, Outgoing, Charge)>,
    confirmed: u64,
    /// Reported after the receipts of what went before, so that the count is exact.
    stopped_by: Option<anyhow::Error>,
}

impl Pipeline {
    /// Follows a topic that its broker gives up, as the stock clients do. Any other failure is for
    /// the user to judge.
    async fn run(&mut self, client: &Client, partitions: &[String]) -> anyhow::Result<()> {
        loop {
            let polled = poll_fn(|cx| self.poll(cx)).await;
            let (Err(error), Some(&(moved, ..))) = (&polled, self.unconfirmed.front()) else {
                return polled;
            };
            if error.downcast_ref() != Some(&ClientError::ClosedByBroker) {
                return polled;
            }
            // By the same name and ids, deduplication knows what was stored without a receipt.
            let name = Some(self.producers[moved].name());
            self.producers[moved] = open(client, &partitions[moved], name).await?;
            self.producers[moved].set_next_sequence_id(self.awaited_ids[moved]);
            for (_, message, _) in self.unconfirmed.iter().filter(|it| it.0 == moved) {
                offer(&self.producers[moved], message)?;
            }
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<anyhow::Result<()>> {
        loop {
            while let Some(&(index, ..)) = self.unconfirmed.front()
                && self.producers[index].poll_receipt(cx)?.is_ready()
            {
                self.unconfirmed.pop_front();
                self.awaited_ids[index] += 1;
                self.confirmed += 1;
            }
            let input = match &mut self.inputs {
                None if self.unconfirmed.is_empty() => {
                    return Poll::Ready(self.stopped_by.take().map_or(Ok(()), Err));
                }
                Some(inputs) if self.unconfirmed.len() < UNCONFIRMED_MAX => {
                    ready!(inputs.poll_recv(cx))
                }
                _ => return Poll::Pending,
            };
            match input.map(|input| self.send(input)) {
                Some(Ok(())) => {}
                end => (self.inputs, self.stopped_by) = (None, end.and_then(Result::err)),
            }
        }
    }

    fn send(&mut self, input: Input) -> anyhow::Result<()> {
        let (payload, charge) = input?;
        self.turn = (self.turn + 1) % self.producers.len();
        let message = Outgoing {
            key: self.key.clone(),
            ..Outgoing::new(payload)
        };
        offer(&self.producers[self.turn], &message)?;
        self.unconfirmed.push_back((self.turn, message, charge));
        Ok(())
    }

    fn progress(&self) -> String {
        let stopped = format!("stopped after {}", counted(self.confirmed));
        match self.unconfirmed.len() {
            0 => stopped,
            count => format!("{stopped} (the next {count} may or may not be stored)"),
        }
    }
}
