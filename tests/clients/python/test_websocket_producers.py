"""Publishing with a stock WebSocket library, checked by the stock Pulsar client."""

import base64
import json
import os
import time

import pulsar
import pytest
from support import admin, fetch, identity, numbers_of, publish, receive, request
from websocket_support import (
    ask,
    closing,
    consumer,
    encoded,
    fill,
    numbers_in,
    payload_of,
    producer,
    put,
    reader,
    refusal,
    send,
    send_numbers,
    take,
)


def stock_id(text):
    return identity(pulsar.MessageId.deserialize(base64.b64decode(text)))


def test_a_message_arrives_with_its_fields_under_the_id_of_its_answer(client, topic):
    stock = client.subscribe(topic, "s")
    with producer(topic, producerName="pen") as socket:
        answer = ask(
            socket,
            payload=encoded(b"\xff\x00"),
            key="ключ",
            properties={"a": "<b>", "count": 7},
            eventTime="2021-10-29T16:01:38.967-07:00",
            context=5,
        )
    [message] = receive(stock, 1)
    assert answer == {"result": "ok", "messageId": answer["messageId"], "context": "5"}
    assert stock_id(answer["messageId"]) == identity(message.message_id())
    assert (message.data(), message.partition_key()) == (b"\xff\x00", "ключ")
    assert message.properties() == {"a": "<b>", "count": "7"}
    assert (message.event_timestamp(), message.producer_name()) == (1635548498967, "pen")


@pytest.mark.parametrize("codec", ["NONE", "LZ4", "ZLIB", "ZSTD", "SNAPPY"])
def test_batches_are_made_and_compressed(client, topic, codec):
    stock = client.subscribe(topic, "s")
    batching = {"batchingMaxMessages": 10, "batchingMaxPublishDelay": 600_000}
    with producer(topic, compressionType=codec, batchingEnabled="true", **batching) as socket:
        ids = put(socket, range(30), properties={"filler": "x" * 1000})
    messages = receive(stock, 30)
    assert numbers_of(messages) == list(range(30))
    assert [stock_id(it) for it in ids] == [identity(it.message_id()) for it in messages]
    stored = admin("GET", f"{topic}/internalStats")
    assert stored["numberOfEntries"] == 3
    assert (stored["totalSize"] > 30_000) == (codec == "NONE")


def test_a_batch_has_one_key(topic):
    batching = {"batchingMaxMessages": 3, "batchingMaxPublishDelay": 600_000}
    with producer(topic, batchingEnabled="true", **batching) as socket:
        for number, key in enumerate("aabbb"):
            send_numbers(socket, [number], key=key)
        places = [stock_id(it["messageId"])[1:] for it in take(socket, 5)]
    assert places == [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]


@pytest.mark.parametrize(
    "query",
    [
        {"batchingMaxPublishDelay": 20},
        {"batchingMaxPublishDelay": 600_000, "maxPendingMessages": 3},
    ],
)
def test_a_batch_that_cannot_fill_goes_out_all_the_same(topic, query):
    assert stock_id(fill(topic, range(3), batchingEnabled="true", **query)[0])[2] == 0


def test_a_message_names_its_clusters_even_among_batches(topic):
    with producer(topic, batchingEnabled="true") as socket:
        ids = put(socket, [0], replicationClusters=["west"])
        ids += put(socket, [1], disableReplication=True)
    clusters = []
    for ledger, entry, _ in map(stock_id, ids):
        path = f"admin/v2/persistent/public/default/{topic}/ledger/{ledger}/entry/{entry}"
        with fetch(f"{os.environ['PULSAR_HTTP_URL']}/{path}") as answer:
            clusters.append(answer.headers["X-Pulsar-replicated-to"])
    assert clusters == ["west", "__local__"]


def test_what_is_sent_just_before_closing_is_stored(topic):
    with producer(topic, batchingEnabled="true", batchingMaxPublishDelay=600_000) as socket:
        send_numbers(socket, range(100))
    with reader(topic, messageId="earliest") as socket:
        assert numbers_in(take(socket, 100)) == list(range(100))


def test_a_bad_frame_is_answered_in_its_turn_and_the_session_goes_on(topic):
    good = {"payload": "MA==", "context": "c"}
    frames = [
        (good, "ok", ""),
        ({**good, "payload": "not base64!"}, "send-error:7", "Base64"),
        ({"context": "c"}, "send-error:7", "payload"),
        ({**good, "eventTime": "noon"}, "send-error:7", "eventTime"),
        ({**good, "sequenceId": -1}, "send-error:7", "negative"),
        ({**good, "deliverAt": 1, "deliverAfterMs": 1}, "send-error:7", "only one"),
        ({**good, "valueSchema": "e30="}, "send-error:7", "schema"),
        ({**good, "encryptionParam": "AA=="}, "send-error:7", "encryptionKeys"),
        ({**good, "deliverAfter": 5}, "send-error:3", "deliverAfter"),
        ({**good, "properties": {"a": []}}, "send-error:3", "string"),
        ({**good, "key": "k" * 300_000}, "send-error:3", "beside its payload"),
        ({**good, "payload": encoded(bytes(5_300_000))}, "send-error:8", "limit"),
        ({**good, "key": None, "sequenceId": 0, "deliverAt": 0, "schemaVersion": 0}, "ok", ""),
    ]
    with producer(topic) as socket:
        for frame, _, _ in frames:
            send(socket, **frame)
        for answer, (_, result, words) in zip(take(socket, len(frames)), frames, strict=True):
            assert (answer["result"], answer["context"]) == (result, "c")
            assert words in answer.get("errorMsg", "")
        socket.send("{")
        assert take(socket)[0]["result"] == "send-error:3"
        socket.send(b"{}")
        assert closing(socket)[0] == 1003
    assert admin("GET", f"{topic}/stats")["msgInCounter"] == 2


def test_a_message_that_the_topic_rejects_costs_the_others_nothing(topic):
    admin("PUT", topic)
    admin("POST", f"{topic}/maxMessageSize", 1000)
    admin("PUT", f"{topic}/unload")
    with producer(topic) as socket:
        send_numbers(socket, range(20))
        send(socket, payload=encoded(bytes(2000)))
        send_numbers(socket, range(20, 40))
        results = [answer["result"] for answer in take(socket, 41)]
    assert results == ["ok"] * 20 + ["send-error:8"] + ["ok"] * 20
    assert admin("GET", f"{topic}/internalStats")["numberOfEntries"] == 40


def test_a_large_message_may_come_whole_or_in_fragments(client, topic):
    stock, large = client.subscribe(topic, "s"), os.urandom(1 << 20)
    frame = json.dumps({"payload": encoded(large)})
    with producer(topic) as socket:
        socket.send(frame)
        socket.send(frame[start : start + 50_000] for start in range(0, len(frame), 50_000))
        assert socket.ping().wait(30)
        assert [answer["result"] for answer in take(socket, 2)] == ["ok", "ok"]
    assert [message.data() == large for message in receive(stock, 2)] == [True, True]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"batchEnabled": "true"}, 'no parameter "batchEnabled"'),
        ({"batchingEnabled": "yes"}, "batchingEnabled must be one of"),
        ({"sendTimeoutMillis": "-1"}, "sendTimeoutMillis must be from 0"),
        ({"messageRoutingMode": "CustomPartition"}, "RoundRobinPartition"),
        ({"encryptionKeys": "my-key"}, "the client must encrypt"),
    ],
)
def test_a_parameter_that_cannot_work_refuses_the_handshake(topic, query, words):
    status, reason = refusal(producer, topic, **query)
    assert status == 400 and words in reason


def test_the_broker_s_refusals_have_pulsar_s_statuses(topic):
    assert refusal(producer, "persistent://public/none/t")[0] == 404
    with producer(topic, producerName="pen"):
        assert refusal(producer, topic, producerName="pen")[0] == 409
    with producer(topic, producerName="pen") as socket:
        put(socket, [0])
        admin("POST", f"{topic}/terminate")
        code, reason = closing(socket)
        assert code == 4001 and "terminated" in reason
    assert refusal(producer, topic)[0] == 503


@pytest.mark.parametrize("scheme", ["JavaStringHash", "Murmur3_32Hash"])
def test_a_key_goes_to_the_partition_that_stock_clients_choose(topic, scheme):
    # From Java's String.hashCode, and from Murmur3 with seed 0, modulo 5.
    partition = {"JavaStringHash": 99162322 % 5, "Murmur3_32Hash": 613153351 % 5}[scheme]
    admin("PUT", f"{topic}/partitions", 5)
    with producer(topic, hashingScheme=scheme) as socket:
        put(socket, range(3), key="hello")
    assert admin("GET", f"{topic}-partition-{partition}/stats")["msgInCounter"] == 3


@pytest.mark.parametrize(
    ("mode", "counts"), [("SinglePartition", [0, 0, 6]), ("RoundRobinPartition", [2, 2, 2])]
)
def test_messages_without_a_key_follow_the_routing_mode(topic, mode, counts):
    admin("PUT", f"{topic}/partitions", 3)
    fill(topic, range(6), messageRoutingMode=mode)
    partitions = admin("GET", f"{topic}/partitioned-stats")["partitions"].values()
    assert sorted(it["msgInCounter"] for it in partitions) == counts


def test_sequence_ids_let_the_broker_drop_repeats(topic):
    admin("PUT", topic)
    admin("POST", f"{topic}/deduplicationEnabled", True)
    admin("PUT", f"{topic}/unload")
    fill(topic, range(5), producerName="pen", initialSequenceId=9)
    fill(topic, range(3, 7), producerName="pen", initialSequenceId=12)
    with producer(topic, producerName="pen") as socket:
        put(socket, [6], sequenceId=16)
        put(socket, [7])
    with reader(topic, messageId="earliest") as socket:
        assert numbers_in(take(socket, 8)) == list(range(8))


def test_a_delayed_message_is_overtaken(topic):
    with (
        consumer(topic, subscriptionType="Shared") as receiving,
        producer(topic, batchingEnabled="true") as socket,
    ):
        put(socket, [0], deliverAfterMs=600_000)
        put(socket, [1], deliverAt=int(time.time() * 1000) + 600_000)
        put(socket, [2], deliverAfterMs=1)
        assert numbers_in(take(receiving)) == [2]


def test_a_send_that_is_held_up_times_out_and_the_next_may_succeed(client, topic):
    namespace = f"public/{topic}"
    request("PUT", f"namespaces/{namespace}")
    name = f"persistent://{namespace}/t"
    client.subscribe(name, "s").close()
    publish(client.create_producer(name), range(100))
    with producer(name, sendTimeoutMillis=300) as socket:
        quota = {"limitSize": 1, "limitTime": -1, "policy": "producer_request_hold"}
        request("POST", f"namespaces/{namespace}/backlogQuota", quota)
        request("PUT", f"persistent/{namespace}/t/unload")
        answer = ask(socket, payload="")
        assert answer["result"] == "send-error:8" and "sendTimeoutMillis" in answer["errorMsg"]
        request("DELETE", f"namespaces/{namespace}/backlogQuota")
        assert any(ask(socket, payload="")["result"] == "ok" for _ in range(100))


def test_a_payload_that_the_client_has_encrypted_keeps_what_it_takes_to_decrypt_it(topic):
    keys = {"k.pem": {"keyValue": encoded(b"\xfb\xff sealed key"), "metadata": {"v": "1"}}}
    sealing = {"compressionType": "ZLIB", "uncompressedMessageSize": 99}
    with producer(topic, encryptionKeys=encoded(json.dumps(keys).encode())) as socket:
        send(socket, payload=encoded(b"sealed"), encryptionParam="aXY=", **sealing)
        assert take(socket)[0]["result"] == "ok"
    fill(topic, [1])
    with reader(topic, messageId="earliest", cryptoFailureAction="CONSUME") as socket:
        [message] = take(socket)
    assert payload_of(message) == b"sealed"
    rest = {"keys": keys, "param": "aXY=", "algorithm": None, "batchSize": None}
    assert message["encryptionContext"] == {**sealing, **rest}

    start = {"subscriptionInitialPosition": "Earliest"}
    with consumer(topic, **start) as socket:
        code, reason = closing(socket)
        assert code == 4007 and "cryptoFailureAction" in reason
    assert admin("GET", f"{topic}/stats")["subscriptions"]["s"]["msgBacklog"] == 2
    with consumer(topic, cryptoFailureAction="DISCARD") as socket:
        assert numbers_in(take(socket)) == [1]
    assert admin("GET", f"{topic}/stats")["subscriptions"]["s"]["msgBacklog"] == 1
