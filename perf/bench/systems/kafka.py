"""Apache Kafka: one KRaft node that flushes every append, loaded by its own two tools."""

import base64
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from ..jvm import Host, Line, find, write_properties
from ..machine import HOST
from ..process import MeasurementError, run
from ..server import Server, empty_server
from ..traffic import Pace, Quotas, Traffic
from ..workload import IN_FLIGHT_BYTES, Workload
from .base import JavaSystem, Setup

VERSION = "4.4.0"
TOOLS = "org.apache.kafka.tools"

ARTIFACTS = [
    f"org.apache.kafka:kafka_2.13:{VERSION}",
    f"org.apache.kafka:kafka-tools:{VERSION}",
    "org.apache.logging.log4j:log4j-slf4j-impl:2.25.5",
]

# docs/benchmarks.md gives the reason for each.
OPTIONS = [
    *("-Xms4g", "-Xmx4g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"),
    *("-XX:+AlwaysPreTouch", "-XX:+UseTransparentHugePages"),
]

SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "log.flush.interval.messages": 1,
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    "message.max.bytes": 8 << 20,
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "auto.create.topics.enable": "false",
    "log.segment.delete.delay.ms": 0,
    "log.initial.task.delay.ms": 0,
    "broker.session.timeout.ms": 86_400_000,
}

SENT = r"(\d+) records sent, ([\d.]+) records/sec.* (\d+) ms 50th, (\d+) ms 95th, (\d+) ms 99th, (\d+) ms 99.9th"
CONSUMED = r"([\d: -]{23}), ([\d: -]{23}), [\d.]+, [\d.]+, (\d+),"

# The load beside a drain is sized for this speed, or for the last drain with time to spare.
FIRST_DRAIN_BYTES_PER_SECOND = 100e6


def sent(lines: list[Line], expected: int) -> Traffic:
    end, match = find(lines, SENT)[0]
    if int(match[1]) != expected:
        raise MeasurementError(f"{match[1]} of {expected} messages were confirmed")
    seconds = expected / float(match[2])
    p50, p95, p99, p99_9 = (1e3 * int(milliseconds) for milliseconds in match.groups()[2:])
    curve = [(50, p50), (95, p95), (99, p99), (99.9, p99_9)]
    latency = {"p50_us": p50, "p99_us": p99, "p99_9_us": p99_9, "curve": curve}
    return Traffic(expected, end - seconds, seconds, latency)


def consumed(lines: list[Line], expected: list[int]) -> list[Traffic]:
    consumers = []
    for _, match in find(lines, CONSUMED):
        start, end = (datetime.strptime(match[n], "%Y-%m-%d %H:%M:%S:%f") for n in (1, 2))
        consumers.append(Traffic(int(match[3]), start.timestamp(), (end - start).total_seconds()))
    if sorted(each.messages for each in consumers) != sorted(expected):
        raise MeasurementError(f"{[each.messages for each in consumers]} arrived, of {expected}")
    return consumers


class Kafka(JavaSystem):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.quotas = Quotas()
        self.drain_bytes_per_second = FIRST_DRAIN_BYTES_PER_SECOND

    @cached_property
    def class_path(self) -> str:
        return self.jdk.compile(
            self.machine, self.setup.registries.jars("kafka", ARTIFACTS), "KafkaTopics"
        )

    def version(self) -> str:
        return f"Apache Kafka {VERSION}"

    def cannot(self, workload: Workload) -> str | None:
        if workload.layer == "ledger":
            return "it has no ledger layer"
        if workload.bookies > 1:
            return "it has no ack quorum, and is run as one node"
        if workload.producers > 1 or workload.consumers > workload.partitions:
            return "its tool is one producer, and a partition has one consumer to a group"
        return None

    def is_calibrated(self, workload: Workload) -> bool:
        return workload.backlog is not None or self.quotas.is_known(workload)

    @contextmanager
    def start(self, workload: Workload) -> Iterator[Server]:
        with empty_server(self.machine) as server:
            port, controller_port = self.machine.free_port(), self.machine.free_port()
            server.address, controller = f"{HOST}:{port}", f"{HOST}:{controller_port}"
            own = {
                "listeners": f"PLAINTEXT://{server.address},CONTROLLER://{controller}",
                "controller.quorum.voters": f"1@{controller}",
                "log.dirs": "data",
            }
            settings = SETTINGS | own | self.setup.settings
            file = write_properties(server.directory / "server.properties", settings)
            cluster = base64.b32encode(os.urandom(15)).decode()[:21] + "A"
            words = ["kafka.tools.StorageTool", "format", "-t", cluster, "-c", file.name]
            command = self.jdk.java(self.machine.cpus, self.class_path, *words)
            run(self.machine.cpus, command, cwd=server.directory)
            self.launch(server, OPTIONS, "kafka.Kafka", file)
            server.wait_for(lambda: server.listens_on(port))
            yield server

    def load(self, server: Server, workload: Workload, pace: Pace) -> Traffic:
        with self.client.awake() as host:
            if workload.backlog:
                return self.drain_under_load(host, server, workload, workload.backlog)
            messages = self.quotas.messages(workload, pace)
            topic = self.create(host, server, workload)
            for group in range(workload.subscriptions):
                self.consume(host, server, topic, group, messages)
            # For the groups to form.
            time.sleep(0.3)
            self.produce(host, server, topic, workload, messages)
            lines = host.wait(1 + workload.subscriptions)
        traffic = sent(lines, messages)
        consumers = consumed(lines, [messages] * workload.subscriptions)
        end = max(each.start + each.seconds for each in [traffic, *consumers])
        return self.quotas.learn(workload, replace(traffic, seconds=end - traffic.start))

    def drain_under_load(
        self, host: Host, server: Server, workload: Workload, size: int
    ) -> Traffic:
        assert workload.rate
        topic, messages = self.create(host, server, workload), size // workload.size
        self.produce(host, server, topic, workload, messages)
        sent(host.wait(), messages)
        server.evict_from_page_cache()
        beside = replace(workload, partitions=1)
        live = self.create(host, server, beside)
        count = int(workload.rate * (2 + size / self.drain_bytes_per_second))
        self.consume(host, server, live, 0, count)
        # Unbatched it could not keep the rate up, so it batches what has queued.
        self.produce(host, server, live, beside, count, workload.rate)
        time.sleep(0.5)
        self.consume(host, server, topic, 0, messages)
        lines = host.wait(3)
        load = sent(lines, count)
        drain = max(consumed(lines, [messages, count]), key=lambda each: each.start)
        if drain.start + drain.seconds > load.start + load.seconds:
            raise MeasurementError("the load ended before the drain beside it")
        self.drain_bytes_per_second = size / drain.seconds / 2
        return drain

    def create(self, host: Host, server: Server, workload: Workload) -> str:
        topic = next(self.topics)
        host.run("KafkaTopics", server.address, topic, workload.partitions)
        return topic

    def produce(
        self,
        host: Host,
        server: Server,
        topic: str,
        workload: Workload,
        messages: int,
        rate: int = -1,
    ) -> None:
        # With --record-size the tool spends its time drawing a random letter for each byte.
        payload = server.directory / "payload"
        payload.write_bytes(base64.b64encode(os.urandom(workload.size))[: workload.size])
        batch_bytes = workload.batch_bytes or 0
        properties = {
            "acks": "all",
            "batch.size": batch_bytes,
            "linger.ms": 1 if batch_bytes else 0,
            "buffer.memory": max(IN_FLIGHT_BYTES, 2 * workload.partitions * batch_bytes),
            "max.request.size": 8 << 20,
            "max.in.flight.requests.per.connection": min(workload.window, 5),
            "send.buffer.bytes": -1,
            "request.timeout.ms": 30_000,
            "delivery.timeout.ms": 40_000,
        }
        keys = ["--key-distribution", "range", "--record-key-range", str(workload.keys)]
        host.start(
            *(f"{TOOLS}.ProducerPerformance", "--bootstrap-server", server.address),
            *("--topic", topic, "--num-records", messages, "--payload-file", str(payload)),
            *("--throughput", rate),
            *(keys if workload.keys else []),
            *("--command-property", *(f"{key}={value}" for key, value in properties.items())),
        )

    def consume(self, host: Host, server: Server, topic: str, group: int, messages: int) -> None:
        host.start(
            *(f"{TOOLS}.ConsumerPerformance", "--bootstrap-server", server.address),
            *("--topic", topic, "--group", f"{topic}-{group}", "--num-records", messages),
            *("--timeout", 30_000, "--hide-header"),
            *("--command-property", f"client.id={topic}-{group}"),
        )

    def tidy(self, server: Server) -> None:
        with self.client.awake() as host:
            host.run("KafkaTopics", server.address)

    def is_empty(self, server: Server) -> bool:
        return not any((server.directory / "data").glob("run-*"))
