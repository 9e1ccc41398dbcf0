//! The bookie through its public interface, on the simulated disk.

mod adds;
mod crashes;
mod damage;
mod fences;
mod headway;
mod identity;
mod inspect;
mod machine;
mod memory;
mod peers;
mod relocation;
mod reorder;
mod repair;
mod samples;
mod scale;
mod space;
