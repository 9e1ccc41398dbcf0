"""Opens connections in bursts, each with a token, a lookup and a producer, and drops them again.

It is one lasting process, since starting a load for each burst would itself delay the load whose
latency is watched. Arguments: PORT TOKEN_FILE TOPIC SECONDS. It prints how many it opened.
"""

import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

BURST = 200
BURST_SECONDS = 0.4
CONNECT, PRODUCER, PRODUCER_SUCCESS, LOOKUP = 2, 5, 17, 23


def varint(number: int) -> bytes:
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def message(fields: dict[int, int | bytes]) -> bytes:
    return b"".join(
        varint(tag << 3) + varint(value)
        if isinstance(value, int)
        else varint(tag << 3 | 2) + varint(len(value)) + value
        for tag, value in fields.items()
    )


def frame(kind: int, fields: dict[int, int | bytes]) -> bytes:
    command = message({1: kind, kind: message(fields)})
    return (len(command) + 4).to_bytes(4) + len(command).to_bytes(4) + command


def burst(port: int, greeting: bytes) -> None:
    with ExitStack() as opened:
        streams = []
        for _ in range(BURST):
            link = opened.enter_context(socket.create_connection(("127.0.0.1", port), 30))
            link.sendall(greeting)
            streams.append(opened.enter_context(link.makefile("rb")))
        for stream in streams:
            answers = [stream.read(int.from_bytes(stream.read(4))) for _ in range(3)]
            if not any(it[4:].startswith(message({1: PRODUCER_SUCCESS})) for it in answers):
                raise SystemExit(f"error: the producer was not opened: {answers}")


def main(port: str, token_file: str, topic: str, seconds: str) -> None:
    token = Path(token_file).read_bytes().strip()
    greeting = frame(CONNECT, {1: b"storm", 3: token, 4: 21, 5: b"token"})
    greeting += frame(LOOKUP, {1: topic.encode(), 2: 1})
    greeting += frame(PRODUCER, {1: topic.encode(), 2: 1, 3: 2})
    began, bursts = time.monotonic(), 0
    while time.monotonic() < began + float(seconds):
        burst(int(port), greeting)
        bursts += 1
        time.sleep(max(0, began + bursts * BURST_SECONDS - time.monotonic()))
    print(bursts * BURST)


if __name__ == "__main__":
    main(*sys.argv[1:])
