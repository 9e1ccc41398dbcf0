//! What placement promises about racks.

use crate::Quorum;

/// The most members of one write set that `count` racks can hold, in any ensemble of writable
/// bookies. `racks` has the number of those in each rack, and they must be enough.
pub fn copies_in_racks(quorum: Quorum, racks: &[usize], count: usize) -> usize {
    // An ensemble fills in rounds. Each takes one bookie from every rack that has one left, in any
    // order, so the racks in question can have any `count` places of each round.
    let size = quorum.members();
    let places = |round| {
        racks
            .iter()
            .filter(move |&&it| it > round)
            .map(move |_| round)
    };
    let rounds: Vec<_> = (0..size).flat_map(places).collect();
    let held = |stripe| {
        let in_round = |round| {
            quorum
                .write_set(stripe)
                .filter(|&it| rounds[it] == round)
                .count()
        };
        (0..size).map(|round| in_round(round).min(count)).sum()
    };
    (0..size as u64).map(held).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use geminga_bookie::BookieId;
    use geminga_shard::{random, sim};

    use super::*;
    use crate::{BookieInfo, Status, placement};

    #[test]
    fn the_worst_write_set_that_placement_draws_is_the_one_foretold() {
        for sizes in [[3, 1, 1], [2, 2, 2], [3, 2, 0]] {
            let racks: Vec<usize> = (0..3).flat_map(|rack| vec![rack; sizes[rack]]).collect();
            let bookie = |(id, rack): (u128, &usize)| BookieInfo {
                id: BookieId(id),
                status: Status::Writable,
                rack: rack.to_string(),
                free_bytes: 0,
                is_full: false,
            };
            let all: Vec<_> = (0..).zip(&racks).map(bookie).collect();
            for size in 1..=5 {
                let draw = |_| placement::ensemble(&all, size.into(), random::below).unwrap();
                let drawn: Vec<_> = sim::run(1, async { (0..2000).map(draw).collect() });
                for (write, failed) in (1..=size).flat_map(|it| [(it, 1), (it, 2)]) {
                    let quorum = Quorum::new(size, write, 1).unwrap();
                    let held = |(entry, chosen): (u64, &Vec<BookieId>)| {
                        let members = quorum.write_set(entry).map(|it| chosen[it].0 as usize);
                        members.filter(|&it| racks[it] < failed).count()
                    };
                    let worst = (0..).zip(&drawn).map(held).max();
                    let foretold = copies_in_racks(quorum, &sizes, failed);
                    assert_eq!(worst, Some(foretold), "{quorum}, {failed} of {sizes:?}");
                }
            }
        }
    }
}
