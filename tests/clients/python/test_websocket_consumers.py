"""Consuming and reading with a stock WebSocket library what the stock Pulsar client has sent."""

import datetime
import os
import ssl
import time
from pathlib import Path

import pulsar
import pytest
from support import admin, await_backlog, await_value, publish, receive, subscription_stats
from websocket_support import (
    ack,
    ask,
    assert_silent,
    closing,
    consumer,
    dial,
    fill,
    nack,
    numbers_in,
    path_of,
    payload_of,
    producer,
    put,
    reader,
    refusal,
    send,
    send_numbers,
    take,
)

SHARED = {"subscriptionType": "Shared"}
IN_TENS = {"batchingEnabled": "true", "batchingMaxMessages": 10, "batchingMaxPublishDelay": 600_000}


def test_a_message_arrives_with_its_fields_and_its_ack_lasts(client, topic):
    with consumer(topic, "a%2Fb+c", consumerName="ear", priorityLevel=2) as socket:
        client.create_producer(topic).send(
            b"\xff", partition_key="k", properties={"a": "b"}, event_timestamp=1500
        )
        [message] = take(socket)
        assert subscription_stats(topic, "a/b c")["consumers"][0]["consumerName"] == "ear"
        # As some clients do, it sends the whole message back.
        send(socket, **message)
    assert subscription_stats(topic, "a/b c")["msgBacklog"] == 0
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(
        message.pop("publishTime")
    )
    assert abs(age.total_seconds()) < 600
    assert message == {
        "messageId": message["messageId"],
        "payload": "/w==",
        "key": "k",
        "properties": {"a": "b"},
        "eventTime": "1970-01-01T00:00:01.500Z",
        "redeliveryCount": 0,
    }


@pytest.mark.parametrize("codec", ["NONE", "LZ4", "ZLib", "ZSTD", "SNAPPY"])
def test_batches_are_unpacked_and_only_unacknowledged_members_return(client, topic, codec):
    stock = client.create_producer(
        topic,
        compression_type=getattr(pulsar.CompressionType, codec),
        batching_enabled=True,
        batching_max_publish_delay_ms=600_000,
    )
    with consumer(topic) as socket:
        publish(stock, range(20))
        messages = take(socket, 20)
        assert numbers_in(messages) == list(range(20))
        ack(socket, messages[::2])
    with consumer(topic) as socket:
        assert numbers_in(ack(socket, take(socket, 10))) == list(range(1, 20, 2))
    assert subscription_stats(topic, "s")["msgBacklog"] == 0


def test_chunks_are_put_together_given_back_and_buried_as_one(client, topic):
    large, dead = os.urandom(5_300_000), client.subscribe(f"{topic}-s-DLQ", "s")
    with consumer(topic, negativeAckRedeliveryDelay=0, maxRedeliverCount=1, **SHARED) as socket:
        client.create_producer(topic, chunking_enabled=True).send(large)
        for _ in range(2):
            assert [payload_of(it) == large for it in nack(socket, take(socket))] == [True]
        assert [it.data() == large for it in receive(dead, 1)] == [True]
        await_backlog(topic, "s", 0)


@pytest.mark.parametrize("opening", [consumer, reader])
def test_no_more_than_the_queue_s_size_is_unanswered(topic, opening):
    with opening(topic, receiverQueueSize=3) as socket:
        fill(topic, range(10), **IN_TENS)
        first = take(socket, 3)
        assert_silent(socket)
        ack(socket, first[:2])
        assert numbers_in(take(socket, 2)) == [3, 4]
        assert_silent(socket)


def test_a_busy_worker_holds_back_nothing_from_the_others(topic):
    with consumer(topic, receiverQueueSize=1, **SHARED) as busy:
        fill(topic, range(10))
        assert numbers_in(take(busy)) == [0]
        with consumer(topic, **SHARED) as idle:
            assert numbers_in(take(idle, 9)) == list(range(1, 10))


def test_pull_mode_sends_what_is_permitted_and_takes_acks_from_any_session(topic):
    with consumer(topic, pullMode="true", **SHARED) as socket:
        fill(topic, range(10), **IN_TENS)
        assert_silent(socket)
        send(socket, type="permit", permitMessages=4)
        messages = take(socket, 4)
        assert_silent(socket)
        send(socket, type="permit", permitMessages=6)
        messages += take(socket, 6)
        with consumer(topic, pullMode="true", **SHARED) as other:
            ack(other, messages)
    assert numbers_in(messages) == list(range(10))
    assert subscription_stats(topic, "s")["msgBacklog"] == 0


def test_pull_mode_goes_on_however_many_messages_are_not_answered(client, topic):
    with consumer(topic, pullMode="true") as socket:
        send(socket, type="permit", permitMessages=10_100)
        stock = client.create_producer(topic, batching_enabled=True, block_if_queue_full=True)
        publish(stock, range(10_100))
        assert numbers_in(take(socket, 10_100)) == list(range(10_100))


def test_a_negative_ack_brings_back_that_member_alone_until_it_is_a_dead_letter(client, topic):
    dead = client.subscribe(f"{topic}-dead", "s")
    policy = {"maxRedeliverCount": 2, "deadLetterTopic": f"{topic}-dead"}
    with consumer(topic, negativeAckRedeliveryDelay=10, **policy, **SHARED) as socket:
        with producer(topic, **IN_TENS) as sending:
            put(sending, range(10), key="k", properties={"a": "b"})
        others = take(socket, 10)
        again = [others.pop(3)]
        for count in 1, 2:
            nack(socket, again)
            again = take(socket)
            assert (numbers_in(again), again[0]["redeliveryCount"]) == ([3], count)
        nack(socket, again)
        [letter] = receive(dead, 1)
        assert_silent(socket)
        ack(socket, others)
        await_backlog(topic, "s", 0)
    properties = letter.properties()
    assert (letter.data(), letter.partition_key(), properties["a"]) == (b"3", "k", "b")
    assert properties["REAL_TOPIC"] == f"persistent://public/default/{topic}"
    assert properties["ORIGIN_MESSAGE_ID"].endswith(":0:-1:3")


def test_a_negative_ack_waits_for_its_delay(topic):
    with consumer(topic, receiverQueueSize=1, **SHARED) as socket:
        fill(topic, range(2))
        nack(socket, take(socket))
        assert numbers_in(ack(socket, take(socket))) == [1]
        assert_silent(socket)


def test_a_negative_ack_comes_back_after_its_delay(topic):
    with consumer(topic, negativeAckRedeliveryDelay=500, **SHARED) as socket:
        fill(topic, range(1))
        first = take(socket)
        refused = time.monotonic()
        nack(socket, first)
        assert numbers_in(take(socket)) == [0]
        assert time.monotonic() - refused >= 0.5


def test_an_exclusive_subscription_goes_back_in_order(topic):
    with consumer(topic, negativeAckRedeliveryDelay=0, receiverQueueSize=5) as socket:
        fill(topic, range(50))
        messages = take(socket, 5)
        nack(socket, messages[1:2])
        numbers = [numbers_in(ack(socket, take(socket)))[0] for _ in range(50)]
    assert numbers == list(range(50))


@pytest.mark.parametrize("kind", ["Exclusive", "Failover", "Shared", "Key_Shared"])
def test_what_is_not_acknowledged_in_time_comes_again(topic, kind):
    with consumer(topic, subscriptionType=kind, ackTimeoutMillis=200) as socket:
        fill(topic, [7])
        assert numbers_in(take(socket, 2)) == [7, 7]
        assert subscription_stats(topic, "s")["type"] == kind


@pytest.mark.parametrize("mode", ["Durable", "NonDurable"])
def test_sessions_outlast_their_topic_s_moves(topic, mode):
    count, step = 200, 50
    with (
        consumer(topic, subscriptionMode=mode, receiverQueueSize=20) as consuming,
        reader(topic, receiverQueueSize=20) as reading,
        producer(topic) as sending,
    ):
        seen, kept = {consuming: [], reading: []}, {consuming: [], reading: []}
        for end in range(step, count + 1, step):
            send_numbers(sending, range(end - step, end))
            admin("PUT", f"{topic}/unload")
            assert {it["result"] for it in take(sending, step)} == {"ok"}
            for socket, numbers in seen.items():
                # The last five of each round are acknowledged only after the next move.
                ack(socket, kept[socket])
                kept[socket] = []
                while end - 1 not in numbers:
                    messages = take(socket)
                    numbers += numbers_in(messages)
                    if numbers[-1] < end - 5:
                        ack(socket, messages)
                    else:
                        kept[socket] += messages
    assert seen[reading] == list(range(count))
    # A subscription that is not durable loses its last acks with the topic.
    consumed = seen[consuming] if mode == "Durable" else list(dict.fromkeys(seen[consuming]))
    assert consumed == list(range(count))


def test_a_reader_begins_after_the_message_that_it_names(topic):
    ids = fill(topic, range(20), **IN_TENS) + fill(topic, range(20, 23))
    for after in 3, 9, 20:
        with reader(topic, messageId=ids[after], readerName="eye") as socket:
            assert numbers_in(take(socket, 22 - after)) == list(range(after + 1, 23))
    with reader(topic) as socket:
        admin("PUT", f"{topic}/unload")
        ids = fill(topic, [23])
        assert [it["messageId"] for it in take(socket)] == ids
    await_value(lambda: admin("GET", f"{topic}/subscriptions"), [])


def test_every_partition_is_consumed_and_read(client, topic):
    admin("PUT", f"{topic}/partitions", 4)
    with consumer(topic, receiverQueueSize=3) as socket:
        publish(client.create_producer(topic), range(40))
        messages = [ack(socket, take(socket))[0] for _ in range(40)]
    assert sorted(numbers_in(messages)) == list(range(40))
    stats = admin("GET", f"{topic}/partitioned-stats")
    assert stats["subscriptions"]["s"]["msgBacklog"] == 0
    with reader(topic, messageId="earliest") as socket:
        assert sorted(numbers_in(take(socket, 40))) == list(range(40))
    assert refusal(reader, topic, messageId=messages[0]["messageId"])[0] == 400


def test_a_topic_that_stores_nothing_reaches_those_who_listen(topic):
    topic = f"non-persistent://public/default/{topic}"
    with consumer(topic) as consuming, reader(topic) as reading:
        fill(topic, range(100))
        assert numbers_in(ack(consuming, take(consuming, 100))) == list(range(100))
        assert numbers_in(take(reading, 100)) == list(range(100))


def test_a_negative_ack_loses_no_other_message_of_a_topic_that_stores_nothing(topic):
    topic = f"non-persistent://public/default/{topic}"
    with consumer(topic, negativeAckRedeliveryDelay=0, receiverQueueSize=2) as socket:
        fill(topic, range(10), **IN_TENS)
        messages = [nack(socket, take(socket))[0] for _ in range(10)]
    assert numbers_in(messages) == list(range(10))
    assert refusal(consumer, topic, maxRedeliverCount=1, **SHARED)[0] == 400


def test_the_id_of_a_batch_that_there_is_not_costs_no_other_ack(topic):
    # Ledger 1, entry 0, the first of 100,000.
    made_up = "CAEQACAAMKCNBg=="
    with consumer(topic) as socket:
        fill(topic, range(20))
        for message in take(socket, 20):
            send(socket, messageId=made_up)
            ack(socket, [message])
    assert subscription_stats(topic, "s")["msgBacklog"] == 0


@pytest.mark.parametrize("by", ["topics", "topicsPattern"])
def test_one_session_consumes_several_topics(topic, by):
    names = [f"persistent://public/default/{topic}-{letter}" for letter in "abc"]
    for name in names:
        admin("PUT", name.rpartition("/")[2])
    query = {by: ",".join(names[:2]) if by == "topics" else f"{topic}-[ab]"}
    with dial("v3/consumer/s", query=query) as socket:
        for number, name in enumerate(names):
            fill(name, [number])
        messages = ack(socket, take(socket, 2))
        assert_silent(socket)
    assert {it["topic"]: payload_of(it) for it in messages} == {names[0]: b"0", names[1]: b"1"}
    assert [subscription_stats(f"{topic}-{it}", "s")["msgBacklog"] for it in "ab"] == [0, 0]


@pytest.mark.parametrize("opening", [consumer, reader])
def test_the_end_of_a_terminated_topic_is_told(topic, opening):
    with opening(topic) as socket:
        fill(topic, range(3))
        ack(socket, take(socket, 3))
        assert ask(socket, type="isEndOfTopic") == {"endOfTopic": False}
        admin("POST", f"{topic}/terminate")
        await_value(lambda: ask(socket, type="isEndOfTopic"), {"endOfTopic": True})


def test_unsubscribing_ends_the_session_and_says_how_it_went(topic):
    with consumer(topic, **SHARED) as first, consumer(topic, **SHARED) as second:
        send(first, type="unsubscribe")
        assert closing(first)[0] == 4008
        await_value(lambda: len(subscription_stats(topic, "s")["consumers"]), 1)
        send(second, type="unsubscribe")
        assert closing(second) == (1000, "Unsubscribed")
    assert admin("GET", f"{topic}/subscriptions") == []


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        ('{"type": "nack", "messageId": "ID"}', 4003),
        ('{"typ": "negativeAcknowledge", "messageId": "ID"}', 4003),
        ('{"type": "permit", "permitMessages": 1}', 4003),
        ("{}", 4003),
        ('{"messageId": "!"}', 4007),
    ],
)
def test_a_frame_that_is_not_understood_acknowledges_nothing(topic, frame, code):
    with consumer(topic) as socket:
        [message_id] = fill(topic, [0])
        take(socket)
        socket.send(frame.replace("ID", message_id))
        assert closing(socket)[0] == code
    assert subscription_stats(topic, "s")["msgBacklog"] == 1


def test_a_consumer_that_cannot_work_is_refused(topic):
    for query in [
        {"subscriptionType": "Queue"},
        {"maxRedeliverCount": 3},
        {"deadLetterTopic": "dead", **SHARED},
        {"topics": "other"},
    ]:
        assert refusal(consumer, topic, **query)[0] == 400, query
    for query in [{}, {"topicsPattern": "("}, {"topics": "a//b"}]:
        assert refusal(dial, "v3/consumer/s", query=query)[0] == 400, query
    with consumer(topic):
        assert refusal(consumer, topic)[0] == 409


@pytest.mark.parametrize("by", ["header", "query", "certificate"])
def test_a_secured_server_takes_each_kind_of_credentials(topic, by):
    files, root = Path(os.environ["SECURE_FILES"]), os.environ["PULSAR_HTTPS_URL"]
    token = (files / "admin.jwt").read_text().strip()
    options = {"root": root, "ssl": ssl.create_default_context(cafile=files / "ca.pem")}
    # The test's authority is made as users make theirs, without the extensions that this wants.
    options["ssl"].verify_flags &= ~ssl.VERIFY_X509_STRICT
    assert refusal(dial, path_of("producer", topic), **options)[0] == 401
    if by == "header":
        options["additional_headers"] = {"Authorization": f"Bearer {token}"}
    elif by == "query":
        options["query"] = {"token": token}
    else:
        options["ssl"].load_cert_chain(files / "admin.pem", files / "admin.key")
    with (
        dial(path_of("reader", topic), **options) as reading,
        dial(path_of("producer", topic), **options) as sending,
    ):
        put(sending, range(100))
        assert numbers_in(take(reading, 100)) == list(range(100))
