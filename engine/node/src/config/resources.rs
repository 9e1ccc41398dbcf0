//! Fits the CPU, shard, memory and connection keys to the machine.

use anyhow::{Result, bail, ensure};
use bytesize::{ByteSize, MIB};

use super::Keys;
use crate::machine::Machine;

/// A topic's slot is one byte, so further shards would own nothing.
const SHARDS_MAX: usize = 256;

/// Room for a shard's journal batches in flight and a few messages of the largest default size.
const SHARD_MEMORY_BYTES_MIN: u64 = 32 * MIB;

const SHARD_MEMORY_BYTES_DEFAULT: u64 = 256 * MIB;

/// Kept from clients, because a file that storage cannot open stops the server. A shard needs its
/// rings, its cache of 128 open files and the segments that it is writing.
const SHARD_DESCRIPTORS: usize = 160;
const PROCESS_DESCRIPTORS: usize = 128;
const CLIENT_DESCRIPTORS_MIN: usize = 64;

const HTTP_CONNECTIONS_MAX: usize = 4096;

#[derive(Debug, PartialEq)]
pub(crate) struct Resources {
    /// Every thread of the process stays on these.
    pub cpus: Vec<usize>,
    /// One for each shard. With more shards than CPUs, some share.
    pub shard_cpus: Vec<usize>,
    /// Otherwise each may run on any of `cpus`. Servers that use part of one machine, as containers
    /// with a CPU quota do, would all choose its first CPUs.
    pub pins_shards: bool,
    pub memory_bytes: usize,
    pub pulsar_connections_max: usize,
    pub http_connections_max: usize,
}

impl Resources {
    pub fn plan(keys: &Keys, machine: &Machine) -> Result<Self> {
        let (cpus, usable) = match &keys.cpus {
            Some(list) => (list.0.clone(), list.0.len()),
            None => (machine.cpus.clone(), machine.parallelism),
        };
        if let Some(cpu) = cpus.iter().find(|cpu| !machine.cpus.contains(cpu)) {
            let allowed = &machine.cpus;
            bail!("cpus names CPU {cpu}, but this process may use only {allowed:?}");
        }

        // By default, half of the machine is left to the kernel's socket buffers and to others.
        let available_bytes = keys.memory.map_or(machine.memory_bytes / 2, |size| size.0);
        let affordable = (available_bytes / SHARD_MEMORY_BYTES_MIN) as usize;
        let descriptors = machine.descriptors;
        let unsharded = PROCESS_DESCRIPTORS + CLIENT_DESCRIPTORS_MIN;
        let openable = descriptors.saturating_sub(unsharded) / SHARD_DESCRIPTORS;
        let fitting = usable.min(affordable).min(openable);
        let shards = keys.shards.unwrap_or(fitting.clamp(1, SHARDS_MAX));
        ensure!(
            (1..=SHARDS_MAX).contains(&shards),
            "shards must be between 1 and {SHARDS_MAX}"
        );
        ensure!(
            shards <= affordable,
            "memory must be at least {} with shards = {shards}, but is {}",
            ByteSize(shards as u64 * SHARD_MEMORY_BYTES_MIN),
            ByteSize(available_bytes)
        );
        ensure!(
            shards <= openable,
            "the limit on open files must be at least {} with shards = {shards}, but is \
             {descriptors}; raise it with `ulimit -n`",
            unsharded + shards * SHARD_DESCRIPTORS
        );
        let for_clients = descriptors - PROCESS_DESCRIPTORS - shards * SHARD_DESCRIPTORS;
        let http_connections_max = HTTP_CONNECTIONS_MAX.min(for_clients / 4);
        let for_pulsar = for_clients - http_connections_max;
        let pulsar_connections_max = match keys.roles.is_some_and(|roles| roles.proxy) {
            // Each of a proxy's connections, HTTP's too, has another to a broker.
            true => (keys.proxy.max_connections.get()).min((for_pulsar - http_connections_max) / 2),
            false => keys.broker.max_connections.min(for_pulsar),
        };
        let memory_bytes = match keys.memory {
            Some(_) => available_bytes,
            None => available_bytes.min(shards as u64 * SHARD_MEMORY_BYTES_DEFAULT),
        };
        Ok(Self {
            shard_cpus: cpus.iter().copied().cycle().take(shards).collect(),
            pins_shards: keys.cpus.is_some() || shards >= cpus.len(),
            cpus,
            memory_bytes: memory_bytes as usize,
            pulsar_connections_max,
            http_connections_max,
        })
    }
}
