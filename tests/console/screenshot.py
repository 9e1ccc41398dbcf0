"""Takes the README's picture, of a real cluster under a made-up load."""

import math
import os
import sys
import tempfile
import time

import pulsar
from browser import Tab, launch
from deployments import Deployment
from playwright.sync_api import sync_playwright

SECONDS = 80
TICK = 0.05

# A topic, its messages a second, and how much of that its consumer keeps up with.
LOAD = [
    ("shop/checkout/orders", 120, 1),
    ("shop/checkout/payments", 80, 1),
    ("shop/search/clicks", 260, 0.7),
    ("fleet/telemetry/positions", 180, 0.9),
    ("fleet/telemetry/alerts", 20, 0.5),
]


def work(client, tab):
    streams = []
    for topic, rate, share in LOAD:
        consumer = client.subscribe(topic, "workers", receiver_queue_size=20)
        streams.append((client.create_producer(topic), consumer, rate, share, [0.0, 0.0]))
    began = last = time.monotonic()
    while (now := time.monotonic()) < began + SECONDS:
        for index, (producer, consumer, rate, share, due) in enumerate(streams):
            due[0] += (now - last) * rate * (1 + 0.6 * math.sin((now - began) / 7 + index / 2))
            due[1] = min(due[1] + (now - last) * rate * (2 if share == 1 else share), rate)
            while due[0] >= 1:
                producer.send_async(b"x" * 400, None)
                due[0] -= 1
            try:
                while due[1] >= 1:
                    consumer.acknowledge(consumer.receive(1))
                    due[1] -= 1
            except pulsar.Timeout:
                pass
        last = now
        tab.page.wait_for_timeout(TICK * 1000)


def main(path):
    with (
        tempfile.TemporaryDirectory(dir=os.environ["CONSOLE_WORK"]) as directory,
        Deployment(os.environ["SERVER_BINARY"], directory) as cluster,
        sync_playwright() as playwright,
    ):
        cluster.cluster()
        for namespace in {topic.rsplit("/", 1)[0] for topic, _, _ in LOAD}:
            cluster.namespace(namespace)
        tab = Tab(launch(playwright), cluster.http[0], viewport={"width": 1280, "height": 740})
        work(cluster.client(), tab.go())
        tab.page.screenshot(path=path)
        if tab.faults:
            sys.exit("\n".join(tab.faults))


main(sys.argv[1])
