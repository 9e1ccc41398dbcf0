"""Steps that the tests of the WebSocket API share."""

import base64
import json
import os
import urllib.parse

import pytest
from support import PATIENCE_SECONDS, QUIET_MS
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect


def dial(path, root=None, query=None, **options):
    url = (root or os.environ["PULSAR_HTTP_URL"]).replace("http", "ws", 1)
    return connect(
        f"{url}/ws/{path}?{urllib.parse.urlencode(query or {})}",
        proxy=None,
        max_size=None,
        max_queue=None,
        open_timeout=PATIENCE_SECONDS,
        **options,
    )


def path_of(kind, topic):
    domain, _, name = topic.rpartition("://")
    return f"v2/{kind}/{domain or 'persistent'}/{name if domain else 'public/default/' + name}"


def producer(topic, **query):
    return dial(path_of("producer", topic), query=query)


def reader(topic, **query):
    return dial(path_of("reader", topic), query=query)


def consumer(topic, subscription="s", **query):
    return dial(f"{path_of('consumer', topic)}/{subscription}", query=query)


def encoded(payload):
    return base64.b64encode(payload).decode()


def send(socket, **frame):
    socket.send(json.dumps(frame))


def take(socket, count=1):
    return [json.loads(socket.recv(PATIENCE_SECONDS)) for _ in range(count)]


def ask(socket, **frame):
    send(socket, **frame)
    return take(socket)[0]


def send_numbers(socket, numbers, **fields):
    for number in numbers:
        send(socket, payload=encoded(b"%d" % number), context=str(number), **fields)


def put(socket, numbers, **fields):
    """Sends without waiting in between, and returns the ids from the answers."""
    send_numbers(socket, numbers, **fields)
    answers = take(socket, len(numbers))
    assert [(it["result"], it["context"]) for it in answers] == [("ok", str(n)) for n in numbers]
    return [answer["messageId"] for answer in answers]


def fill(topic, numbers, **query):
    with producer(topic, **query) as socket:
        return put(socket, numbers)


def ack(socket, messages, **fields):
    for message in messages:
        send(socket, messageId=message["messageId"], **fields)
    return messages


def nack(socket, messages):
    return ack(socket, messages, type="negativeAcknowledge")


def payload_of(message):
    return base64.b64decode(message["payload"])


def numbers_in(messages):
    return [int(payload_of(message)) for message in messages]


def assert_silent(socket):
    with pytest.raises(TimeoutError):
        socket.recv(QUIET_MS / 1000)


def closing(socket):
    """The code and the reason with which the server closes the session."""
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(PATIENCE_SECONDS)
    return closed.value.rcvd.code, closed.value.rcvd.reason


def refusal(opening, *arguments, **options):
    """The status and the reason with which the server refuses the handshake."""
    with pytest.raises(InvalidStatus) as refused, opening(*arguments, **options):
        pass
    response = refused.value.response
    return response.status_code, json.loads(response.body)["reason"]
