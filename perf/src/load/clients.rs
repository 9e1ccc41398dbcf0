//! The connections that a worker's producers, or its consumers, are dealt out to.

use std::cell::Cell;

use geminga_netproto::client::{Client, ClientError};

use super::Args;

#[derive(Clone)]
pub struct Clients {
    all: Vec<Client>,
    dealt: Cell<usize>,
}

impl Clients {
    /// A client dials only once it is used.
    pub fn for_producers_and_consumers(args: &Args) -> Result<[Self; 2], ClientError> {
        let group = |count| {
            let clients = (0..count).map(|_| Client::new(&args.url, args.client_config()));
            Ok::<_, ClientError>(Self {
                all: clients.collect::<Result<_, _>>()?,
                dealt: Cell::new(0),
            })
        };
        Ok(match args.connections {
            Some(count) => [group(count)?, group(count)?],
            None => group(1).map(|shared| [shared.clone(), shared])?,
        })
    }

    pub fn next(&self) -> &Client {
        let turn = self.dealt.replace(self.dealt.get() + 1);
        &self.all[turn % self.all.len()]
    }
}
