//! Tests of the runtime, in one binary to keep linking short.

mod cluster_faults;
mod contract;
mod epoll;
mod executors;
mod glommio_faults;
mod load;
mod primitives;
mod simulated_disk;
mod simulator;
mod support;
mod udp;
