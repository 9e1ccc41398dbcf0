"""Stock clients that publish and consume at a steady rate, and record what they see."""

import functools
import itertools
import random
import threading
import time
import zlib
from dataclasses import dataclass
from typing import Any

import pulsar
from cluster import Cluster, Options, Server
from history import History, Message, MessageId, Outcome, Send, Subscription, violations
from support import PATIENCE_SECONDS, Failure, say, wait_until

# Sends that a producer may have outstanding. Further ones fail without leaving the client.
PENDING_MAX = 1000


@dataclass(frozen=True)
class Style:
    """How a producer sends. With no time-out it sends again until it has a receipt."""

    batching: bool = False
    timeout_ms: int = 0


def label_of(payload: bytes) -> str:
    name = payload[:64].partition(b" ")[0].decode(errors="replace")
    return f"{name}#{zlib.crc32(payload):08x}"


def id_of(message_id: Any) -> MessageId:
    return (message_id.ledger_id(), message_id.entry_id(), message_id.batch_index())


def message_of(received: Any) -> Message:
    return Message(id_of(received.message_id()), label_of(received.data()))


class Producer:
    def __init__(self, client: Any, topic: str, name: str, style: Style, history: History) -> None:
        self.name = f"{topic}/{name}"
        # When the newest send that has a receipt began.
        self.acknowledged_from = 0.0
        self._history = history
        self._sent = self._answered = 0
        self._lock = threading.Lock()
        self._producer = client.create_producer(
            topic,
            batching_enabled=style.batching,
            batching_max_publish_delay_ms=50,
            send_timeout_millis=style.timeout_ms,
            max_pending_messages=PENDING_MAX,
        )

    def send(self, filler: bytes) -> None:
        payload = f"{self.name}/{self._sent} ".encode() + filler
        self._sent += 1
        send = Send(self.name, label_of(payload), time.monotonic())
        self._history.sends.append(send)
        self._producer.send_async(payload, functools.partial(self._record, send))

    def _record(self, send: Send, result: Any, message_id: Any) -> None:
        send.ended = time.monotonic()
        if result == pulsar.Result.Ok:
            send.id, send.outcome = id_of(message_id), Outcome.OK
            self.acknowledged_from = send.began
        elif result == pulsar.Result.ProducerQueueIsFull:
            send.outcome = Outcome.FAILED
        with self._lock:
            self._answered += 1

    def is_settled(self) -> bool:
        return self._answered == self._sent

    def close(self) -> None:
        self._producer.close()


class Workload:
    def __init__(self, cluster: Cluster, options: Options) -> None:
        self.histories: dict[str, History] = {}
        self._cluster = cluster
        self._directory = options.directory
        self._random = random.Random(options.seed)
        # By their service URLs.
        self._clients: dict[str, Any] = {}
        self._producers: list[Producer] = []
        # The client closes a consumer that nothing refers to.
        self._consumers: list[Any] = []
        self._kept: list[str] = []
        self._stopping = threading.Event()
        self._pacer: threading.Thread | None = None

    def _connect(self, url: str) -> Any:
        log = pulsar.FileLogger(pulsar.LoggerLevel.Info, str(self._directory / "clients.log"))
        return pulsar.Client(url, logger=log)

    def add_topic(
        self, topic: str, styles: list[Style], kept: bool = True, through: Server | None = None
    ) -> None:
        """A kept topic has a subscription that acks nothing, so that it can be read at the end."""
        url = f"pulsar://{through.host.address}:6650" if through else self._cluster.service_url()
        client = self._clients[url] = self._clients.get(url) or self._connect(url)
        history = self.histories[topic] = History()
        if kept:
            client.subscribe(topic, "keeper").close()
            self._kept.append(topic)
        for name, kind, consumers in [
            ("exclusive", pulsar.ConsumerType.Exclusive, 1),
            ("shared", pulsar.ConsumerType.Shared, 2),
        ]:
            subscription = Subscription(name, ordered=consumers == 1)
            history.subscriptions.append(subscription)
            listener = functools.partial(self._consume, subscription)
            for _ in range(consumers):
                consumer = client.subscribe(topic, name, kind, message_listener=listener)
                self._consumers.append(consumer)
        for number, style in enumerate(styles):
            self._producers.append(Producer(client, topic, f"p{number}", style, history))

    @staticmethod
    def _consume(subscription: Subscription, consumer: Any, received: Any) -> None:
        subscription.deliveries.append(message_of(received))
        try:
            if subscription.ordered:
                consumer.acknowledge_cumulative(received)
            else:
                consumer.acknowledge(received)
        except pulsar.PulsarException:
            # It is between connections, and will be sent the message again.
            pass

    def start(self, rate: int, sizes: range) -> None:
        """Sends `rate` messages a second, whatever becomes of them, from each producer in turn."""

        def pace() -> None:
            started = time.monotonic()
            for number in itertools.count():
                if self._stopping.wait(started + number / rate - time.monotonic()):
                    return
                producer = self._producers[number % len(self._producers)]
                producer.send(self._random.randbytes(self._random.choice(sizes)))

        self._pacer = threading.Thread(target=pace, daemon=True)
        self._pacer.start()
        self.await_receipts()

    def sends(self) -> list[Send]:
        return [send for history in self.histories.values() for send in history.sends]

    def acknowledged(self) -> list[Send]:
        return [send for send in self.sends() if send.outcome is Outcome.OK]

    def await_receipts(self) -> None:
        """Waits until every producer has a receipt for something sent from now on."""
        now = time.monotonic()

        def has_one(producer: Producer) -> bool:
            self._cluster.check()
            return producer.acknowledged_from > now

        for producer in self._producers:
            wait_until(functools.partial(has_one, producer), f"a receipt for {producer.name}")

    def verify(self) -> None:
        """Ends the load on a healed cluster, restarts it, reads everything and checks it."""
        self.await_receipts()
        say("every producer gets receipts")
        assert self._pacer
        self._stopping.set()
        self._pacer.join()
        for producer in self._producers:
            wait_until(producer.is_settled, f"answers to all the sends of {producer.name}")
            producer.close()
        self._cluster.kill()
        self._cluster.start()
        fresh = self._connect(self._cluster.service_url())
        for topic in self._kept:
            self._read_all(fresh, topic)
        try:
            for topic, history in self.histories.items():
                for each in history.subscriptions:
                    drained = functools.partial(self._is_drained, history, each)
                    wait_until(drained, f"subscription {each.name} of {topic} to get everything")
        finally:
            for client in self._clients.values():
                client.shutdown()
            self._judge()

    def _is_drained(self, history: History, subscription: Subscription) -> bool:
        self._cluster.check()
        # A receipt may name the second copy of a message, so the first is not the end.
        delivered = set(subscription.deliveries)
        return all((send.id, send.label) in delivered for send in history.acknowledged())

    def _read_all(self, client: Any, topic: str) -> None:
        """Reads up to a message of its own, so as not to rely on being told where the end is."""
        history = self.histories[topic]
        producer = Producer(client, topic, "end", Style(), history)
        producer.send(b"")
        end = history.sends[-1]
        wait_until(producer.is_settled, f"a receipt from {topic} after the restart")
        if end.outcome is not Outcome.OK:
            raise Failure(f"{topic} refused a message after the restart")
        reader = client.create_reader(topic, pulsar.MessageId.earliest)
        read = history.final_read = []
        while not read or read[-1].label != end.label:
            try:
                read.append(message_of(reader.read_next(PATIENCE_SECONDS * 1000)))
            except pulsar.Timeout:
                raise Failure(f"the final read of {topic} stops after {read[-1:]}") from None
        reader.close()
        producer.close()

    def _judge(self) -> None:
        sends, histories = self.sends(), self.histories.values()
        outcomes = [f"{sum(s.outcome is each for s in sends)} {each.value}" for each in Outcome]
        reads = sum(1 for history in histories for _ in history.reads())
        say(f"sends: {', '.join(outcomes)}; {reads} reads from {ledgers(sends)} ledgers")
        wrong = []
        for topic, history in self.histories.items():
            for check, cases in violations(history).items():
                wrong.append(f"{check} in {topic}, {len(cases)} times: {'; '.join(cases[:3])}")
                (self._directory / f"{topic}.{check}").write_text("\n".join(cases) + "\n")
                (self._directory / f"{topic}.history").write_text(
                    "".join(f"{each}\n" for each in (*history.sends, *history.reads()))
                )
        if wrong:
            raise Failure("\n".join(wrong))
        say("the history has no loss, invention, instability or disorder")


def ledgers(sends: list[Send]) -> int:
    return len({send.id[0] for send in sends if send.id})
