"""Finding the server, and finding it again."""

import os
import subprocess

import pulsar
from support import (
    PATIENCE_SECONDS,
    admin,
    await_backlog,
    connect,
    numbers_of,
    publish,
    receive,
    shard_totals,
)


def test_an_http_service_url_reaches_every_partition(topic):
    admin("PUT", f"{topic}/partitions", 4)
    client = connect(os.environ["PULSAR_HTTP_URL"])
    consumer = client.subscribe(topic, "s")
    publish(client.create_producer(topic), range(40))
    messages = receive(consumer, 40)
    assert sorted(numbers_of(messages)) == list(range(40))
    assert len({message.topic_name() for message in messages}) == 4
    client.close()


def hops_of_round_trips(url, topic, count):
    """What crossed between threads while messages went through every partition, one at a time."""
    admin("PUT", f"{topic}/partitions", 4)
    client = connect(url)
    consumer, producer = client.subscribe(topic, "s"), client.create_producer(topic)

    def round_trips(numbers):
        for number in numbers:
            producer.send(b"0", partition_key=str(number))
            consumer.acknowledge(*receive(consumer, 1))
        return shard_totals()

    # The first messages open ledgers, through the metadata thread.
    before = round_trips(range(40))
    hops = round_trips(range(count)) - before
    client.close()
    assert hops["entriesIn"] == hops["entriesOut"] == count
    return hops


def test_steering_leaves_no_hop_for_a_message(topic):
    steered = hops_of_round_trips(os.environ["PULSAR_URL"], topic, 1000)
    assert steered["relayedCommands"] == steered["relayedBytes"] == 0
    assert steered["wakesFromOtherThreads"] < 250

    # A lookup over HTTP cannot steer, and half of the partitions are on the other shard.
    unsteered = hops_of_round_trips(os.environ["PULSAR_HTTP_URL"], f"{topic}-http", 1000)
    if os.environ["PROXY_FILES"]:
        # A proxy takes each command to its shard.
        assert unsteered["relayedCommands"] == 0
        return
    assert unsteered["relayedBytes"] > unsteered["relayedCommands"] > 250
    assert unsteered["wakesFromOtherThreads"] > 250


def test_producers_consumers_and_readers_carry_on_after_a_restart(client, topic):
    consumer = client.subscribe(topic, "s")
    reader = client.create_reader(topic, pulsar.MessageId.earliest)
    producer = client.create_producer(topic)
    publish(producer, range(10))
    consumer.acknowledge_cumulative(receive(consumer, 10)[4])
    await_backlog(topic, "s", 5)

    def read(count):
        return numbers_of(reader.read_next(PATIENCE_SECONDS * 1000) for _ in range(count))

    assert read(10) == list(range(10))
    # This client asks for no ack receipts, so only a clean stop promises to keep its acks.
    subprocess.run([os.environ["SERVER_CONTROL"], "restart", "TERM"], check=True)
    publish(producer, range(10, 20))
    assert numbers_of(receive(consumer, 15)) == list(range(5, 20))
    assert read(10) == list(range(10, 20))
