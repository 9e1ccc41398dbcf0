"""Steps that the tests share. A message's payload is its number, in decimal."""

import collections
import json
import os
import time
import urllib.request

import pulsar
import pytest

PATIENCE_SECONDS = 30
# How long a consumer must stay empty for a test to conclude that nothing was sent to it.
QUIET_MS = 300


def connect(url):
    logger = pulsar.ConsoleLogger(pulsar.LoggerLevel.Warn)
    return pulsar.Client(url, operation_timeout_seconds=PATIENCE_SECONDS, logger=logger)


def fetch(call):
    """Goes straight to the server, whatever proxy the environment names."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(call, timeout=PATIENCE_SECONDS)


def request(method, path, body=None, root="admin/v2"):
    call = urllib.request.Request(
        f"{os.environ['PULSAR_HTTP_URL']}/{root}/{path}",
        method=method,
        data=None if body is None else json.dumps(body).encode(),
        headers={"Content-Type": "application/json"},
    )
    with fetch(call) as response:
        return json.loads(response.read() or "null")


def admin(method, path, body=None):
    return request(method, f"persistent/public/default/{path}", body)


def shard_totals():
    shards = request("GET", "shards", root="geminga/v1")
    return sum(map(collections.Counter, shards), collections.Counter())


def await_value(read, expected):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (value := read()) != expected:
        assert time.monotonic() < deadline, f"it stays at {value}, not {expected}"
        time.sleep(0.02)


def subscription_stats(topic, subscription):
    return admin("GET", f"{topic}/stats")["subscriptions"][subscription]


def await_backlog(topic, subscription, entries):
    await_value(lambda: subscription_stats(topic, subscription)["msgBacklog"], entries)


def publish(producer, numbers, keys=None):
    """Sends without waiting in between, and returns the ids from the receipts."""
    receipts = []
    for number in numbers:
        producer.send_async(
            str(number).encode(),
            lambda result, message_id: receipts.append((result, identity(message_id))),
            partition_key=None if keys is None else f"key-{number % keys}",
        )
    producer.flush()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while len(receipts) < len(numbers):
        assert time.monotonic() < deadline, f"only {len(receipts)} of {len(numbers)} receipts"
        time.sleep(0.001)
    assert {result for result, _ in receipts} == {pulsar.Result.Ok}
    return [message_id for _, message_id in receipts]


def identity(message_id):
    return (message_id.ledger_id(), message_id.entry_id(), message_id.batch_index())


def number_of(message):
    return int(message.data())


def numbers_of(messages):
    return [number_of(message) for message in messages]


def receive(consumer, count):
    return [consumer.receive(PATIENCE_SECONDS * 1000) for _ in range(count)]


def read_available(reader):
    numbers = []
    while reader.has_message_available():
        numbers.append(number_of(reader.read_next(PATIENCE_SECONDS * 1000)))
    return numbers


def gather(consumers, count):
    """Receives `count` messages from whichever consumers get them, as (consumer, message)."""
    deliveries = []
    deadline = time.monotonic() + PATIENCE_SECONDS
    while len(deliveries) < count:
        assert time.monotonic() < deadline, f"only {len(deliveries)} of {count} messages arrived"
        for consumer in consumers:
            try:
                while len(deliveries) < count:
                    deliveries.append((consumer, consumer.receive(10)))
            except pulsar.Timeout:
                continue
    return deliveries


def assert_quiet(consumer):
    with pytest.raises(pulsar.Timeout):
        consumer.receive(QUIET_MS)
