//! The faults of a run. Any number overlap, but a disk is emptied or a member changed only when the
//! last such change is complete, as an operator would have it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use geminga_shard::{random, sim, spawn, time};

use super::workload::Workload;
use crate::served::rig::{Node, Nodes, SECOND};

async fn pause_up_to(millis: u64) {
    time::sleep(Duration::from_millis(random::below(millis))).await;
}

fn any<T>(choices: &[T]) -> &T {
    &choices[random::below(choices.len() as u64) as usize]
}

/// In half of the runs, two founders meet while the third is down, and then another two.
pub async fn start_in_disorder(nodes: &Nodes) {
    let [first, second, third] = [0, 1, 2].map(|index| &nodes.0[index]);
    first.start().await;
    second.start().await;
    pause_up_to(2000).await;
    if random::below(2) == 0 {
        first.kill();
        second.wipe();
        second.start().await;
        third.start().await;
        pause_up_to(2000).await;
    }
    nodes.start().await;
    nodes.leader().await;
}

#[derive(Clone)]
pub struct Nemesis {
    nodes: Rc<Nodes>,
    workload: Rc<Workload>,
    /// The indexes of the nodes that are, or are to be, the members.
    members: Rc<RefCell<BTreeSet<usize>>>,
    is_changing: Rc<Cell<bool>>,
}

impl Nemesis {
    pub fn new(nodes: Rc<Nodes>, workload: Rc<Workload>) -> Self {
        Self {
            nodes,
            workload,
            members: Rc::new(RefCell::new([0, 1, 2].into())),
            is_changing: Rc::default(),
        }
    }

    /// One or two faults, and most often their end.
    pub async fn strike(&self) {
        for _ in 0..=random::below(2) {
            self.workload.await_write().await;
            self.inject().await;
            pause_up_to(*any(&[50, 1000, 6000])).await;
        }
        if random::below(4) > 0 {
            self.mend().await;
            pause_up_to(2000).await;
        }
    }

    pub async fn make_whole(&self) {
        self.mend().await;
        self.nodes
            .eventually(|| self.is_whole().then_some(()))
            .await;
    }

    async fn inject(&self) {
        let (nodes, members) = (&self.nodes, self.members());
        let leader = nodes.present_leader().filter(|_| random::below(3) > 0);
        let target = leader.unwrap_or(*any(&members));
        let other = *any(&members);
        let client = *any(&self.workload.hosts);
        match random::below(13) {
            0 => target.kill(),
            1 => target.cut_power(),
            2 => target.stop().await,
            3 => target.process().into_iter().for_each(|it| it.pause()),
            4 => nodes.isolate(target),
            5 if target.host != other.host => target.host.partition_one_way(other.host),
            6 => nodes.0.iter().for_each(Node::cut_power),
            7 => {
                // The answer to a write is lost.
                self.workload
                    .hosts
                    .iter()
                    .for_each(|it| target.host.partition_one_way(*it));
                time::sleep(SECOND / 2).await;
                target.host.reset_connections();
            }
            8 => {
                // A client is left with a leader that is deposed behind its back.
                nodes.isolate(target);
                nodes
                    .others(target)
                    .for_each(|it| it.host.partition(client));
                time::sleep(4 * SECOND).await;
            }
            9 if self.is_whole() => {
                target.wipe();
                target.start().await;
            }
            10 if self.is_whole() => self.empty_one_of_two_copies().await,
            11 | 12 if self.is_whole() => self.change_members().await,
            _ => target.host.reset_connections(),
        }
    }

    /// The last writes are on the leader and one follower. That is emptied, and the leader dies.
    pub async fn empty_one_of_two_copies(&self) {
        let (leader, mut followers) = (self.nodes.leader().await, self.members());
        followers.retain(|it| it.host != leader.host);
        followers[0].kill();
        time::sleep(SECOND).await;
        leader.kill();
        followers[1].wipe();
        for follower in followers {
            follower.start().await;
        }
        time::sleep(5 * SECOND).await;
    }

    /// Adds the fourth node, or removes one of four. It goes on under the faults that follow.
    async fn change_members(&self) {
        let (this, admin) = (self.clone(), self.workload.steady.clone());
        let outsider = (0..4).find(|index| !self.members.borrow().contains(index));
        let index = outsider.unwrap_or(random::below(4) as usize);
        let node = &self.nodes.0[index];
        if outsider.is_some() {
            node.wipe();
            node.start().await;
            self.members.borrow_mut().insert(index);
        } else {
            self.members.borrow_mut().remove(&index);
        }
        let (address, id) = (node.address.clone(), node.report().id);
        self.is_changing.set(true);
        spawn(async move {
            while match outsider {
                Some(_) => admin.add(address.clone()).await.is_err(),
                None => admin.remove(id).await.is_err(),
            } {
                time::sleep(SECOND / 2).await;
            }
            this.is_changing.set(false);
        });
    }

    /// A removed member is started too.
    async fn mend(&self) {
        sim::heal_network();
        self.nodes.start().await;
        let processes = self.nodes.0.iter().filter_map(Node::process);
        processes.for_each(|process| process.resume());
    }

    fn members(&self) -> Vec<&Node> {
        let members = self.members.borrow();
        members.iter().map(|&index| &self.nodes.0[index]).collect()
    }

    /// Whether the members all run, vote and know it.
    fn is_whole(&self) -> bool {
        let members = self.members();
        let expected = BTreeSet::from_iter(members.iter().map(|it| (it.report().id, true)));
        let agrees = |node: &&Node| {
            let known = node.report().members.into_iter();
            known
                .map(|it| (it.id, it.is_voter))
                .collect::<BTreeSet<_>>()
                == expected
        };
        let is_led = self.nodes.present_leader().is_some();
        !self.is_changing.get() && is_led && members.iter().all(agrees)
    }
}
