//! The connections that a worker's producers, or its consumers, are dealt out to.

use std::cell::Cell;

use geminga_netproto::client::{Client, ClientError};

use super::Args;

/// What it takes to open a producer or a consumer again.
pub struct Place<Options> {
    pub client: Client,
    pub topic: String,
    pub options: Options,
}

#[derive(Clone)]
pub struct Clients {
    all: Vec<Client>,
    dealt: Cell<usize>,
}

impl Clients {
    /// A client dials only once it is used.
    pub fn for_producers_and_consumers(args: &Args) -> Result<[Self; 2], ClientError> {
        let group = |url: &str, count| {
            let clients = (0..count).map(|_| Client::new(url, args.client_config()));
            Ok::<_, ClientError>(Self {
                all: clients.collect::<Result<_, _>>()?,
                dealt: Cell::new(0),
            })
        };
        let count = args.connections.unwrap_or(1);
        let for_producers = group(&args.url, count)?;
        let for_consumers = match &args.consumer_url {
            None if args.connections.is_none() => for_producers.clone(),
            url => group(url.as_ref().unwrap_or(&args.url), count)?,
        };
        Ok([for_producers, for_consumers])
    }

    /// On the next connection.
    pub fn place<Options>(&self, topic: &str, options: Options) -> Place<Options> {
        let turn = self.dealt.replace(self.dealt.get() + 1);
        Place {
            client: self.all[turn % self.all.len()].clone(),
            topic: topic.to_owned(),
            options,
        }
    }
}
