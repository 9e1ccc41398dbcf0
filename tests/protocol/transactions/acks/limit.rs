//! The bound on acks that wait for the disk.

use geminga::config::Roles;
use geminga_coord::simulated::Simulated;
use geminga_netproto::client::RawConnection;
use geminga_shard::sim;

use super::*;
use crate::nodes::start_with;

/// Of the largest batch. An ack of it is stored in 128 KiB, so 256 make the limit of 32 MiB.
const WORDS: usize = 1 << 14;
const FITTING: usize = 256;

#[test]
fn acks_beyond_those_that_may_wait_for_the_disk_are_refused_for_now_and_have_no_effect() {
    sim::run(sim::seeds(1).start, async {
        let store = Simulated::new();
        let only = |is_broker: bool| Roles {
            broker: is_broker,
            bookie: !is_broker,
            coord: false,
            proxy: false,
        };
        let (bookie, _) = start_with("solo", "bookie", only(false), &store).await;
        let (_, broker) = start_with("solo", "broker", only(true), &store).await;
        broker.unwrap().find_owner(topic(), false).await.unwrap();
        let mut raw = RawConnection::dial("broker:6650").await.unwrap();
        raw.handshake(None).await.unwrap();
        let mut client = Client::over(raw);
        let batch = vec![batch_of(64 * WORDS as i32)];
        let ids = receiving(&mut client, SubType::Exclusive, batch).await;
        let txn = client.begin_on_topic().await;
        // Each names a member that no other does.
        let nth = |n: usize| {
            let mut id = ids[0].clone();
            id.ack_set = vec![1; WORDS];
            id.ack_set[n] = 0;
            CommandAck {
                request_id: Some(n as u64),
                ..acking(txn, AckType::Individual, &[id])
            }
        };
        let next_answer = async |client: &mut Client| match client.answer().await {
            Command::AckResponse(it) => (it.request_id() as usize, it.error.map(|_| it.error())),
            other => panic!("{other:?} in answer to ACK"),
        };

        bookie.pause();
        for n in 0..=FITTING {
            client.tell(nth(n)).await;
        }
        let refused = (FITTING, Some(ServerError::ServiceNotReady));
        assert_eq!(next_answer(&mut client).await, refused);
        bookie.resume();
        for n in 0..FITTING {
            assert_eq!(next_answer(&mut client).await, (n, None));
        }
        assert_eq!(client.request_ack(nth(FITTING)).await, Ok(()));
        assert_eq!(client.request_ack(nth(0)).await, CONFLICT);
    });
}
