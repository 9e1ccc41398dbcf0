"""The checker passes what a store may do, and fails each thing that it may not."""

import itertools
import json
import os
import random
import subprocess

import pytest

A, B = 0, 1


def read(began, ended, key, value=None, revision=None):
    event = {"kind": "read", "key": key, "value": value, "revision": revision}
    return {"client": 0, "pair": 0, "began_ns": began, "ended_ns": ended} | event


def commit(began, ended, conditions, writes, outcome):
    """`outcome` is a revision, "rejected" or "unknown"."""
    applied = isinstance(outcome, int)
    return {"client": 0, "pair": 0, "began_ns": began, "ended_ns": ended} | {
        "kind": "commit",
        "conditions": [{"key": key, "revision": it} for key, it in conditions.items()],
        "writes": [{"key": key, "value": it} for key, it in writes.items()],
        "outcome": "applied" if applied else outcome,
        "revision": outcome if applied else None,
    }


@pytest.fixture
def check(tmp_path):
    def run(operations, *flags):
        """Deals them out to two files, as if from two processes."""
        paths = [tmp_path / "first", tmp_path / "second"]
        for number, path in enumerate(paths):
            path.write_text("".join(json.dumps(it) + "\n" for it in operations[number::2]))
        command = [os.environ["CHECKER_BINARY"], f"-pictures={tmp_path}", *flags, *paths]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + done.stderr

    return run


# Every case follows this: A is 10, at revision 1.
CREATED = commit(0, 1, {A: None}, {A: 10}, 1)
REPLACED = commit(2, 3, {A: 1}, {A: 20}, 2)
DELETED = commit(2, 3, {A: 1}, {A: None}, 2)
UNANSWERED = commit(2, 3, {A: 1}, {A: 20}, "unknown")

ALLOWED = {
    "reads on either side of a write": [
        commit(2, 9, {A: 1}, {A: 20}, 5),
        read(3, 4, A, 10, 1),
        read(5, 6, A, 20, 5),
    ],
    "one of two rivals wins": [REPLACED, commit(2, 3, {A: 1}, {A: 30}, "rejected")],
    "a key is created again": [DELETED, read(4, 5, A), commit(6, 7, {A: None}, {A: 30}, 3)],
    "a comparison is told an old revision": [commit(2, 3, {A: 1, B: None}, {}, 1)],
    "an unknown write is never applied": [UNANSWERED, read(4, 5, A, 10, 1)],
    "an unknown write is applied late": [UNANSWERED, read(4, 5, A, 10, 1), read(6, 7, A, 20, 2)],
    "an unknown write that nobody read": [UNANSWERED, commit(4, 5, {A: 1}, {A: 30}, "rejected")],
    "an unknown deletion": [commit(2, 3, {A: 1}, {A: None}, "unknown"), read(8, 9, A)],
}

FORBIDDEN = {
    "a stale read": [REPLACED, read(4, 5, A, 10, 1)],
    "a lost write": [read(4, 5, A)],
    "a read from the future": [read(2, 3, A, 20, 2), commit(4, 5, {A: 1}, {A: 20}, 2)],
    "reads that go back": [
        commit(2, 9, {A: 1}, {A: 20}, 2),
        read(3, 4, A, 20, 2),
        read(5, 6, A, 10, 1),
    ],
    "an invented value": [read(2, 3, A, 99, 1)],
    "a value under another revision": [read(2, 3, A, 10, 2)],
    "two rivals win": [REPLACED, commit(2, 3, {A: 1}, {A: 30}, 3)],
    "a key that exists is created": [commit(2, 3, {A: None}, {A: 20}, 2)],
    "a rejection for no reason": [commit(2, 3, {A: 1}, {A: 20}, "rejected")],
    "a repeated write is told that it lost to itself": [
        commit(2, 5, {A: 1}, {A: 20}, "rejected"),
        read(6, 7, A, 20, 2),
    ],
    "a creation is applied twice": [DELETED, read(4, 5, A, 10, 3)],
    "a revision repeats after a deletion": [DELETED, commit(4, 5, {A: None}, {A: 30}, 1)],
    "a revision repeats on another key": [commit(2, 3, {B: None}, {B: 20}, 1)],
    "a stale comparison": [REPLACED, commit(4, 5, {A: 1}, {}, 2)],
    "a condition on the other key is ignored": [commit(2, 3, {A: None, B: None}, {B: 20}, 2)],
    "half a transaction": [commit(2, 3, {A: 1, B: None}, {A: 20, B: 20}, 2), read(4, 5, B)],
    "half an unknown transaction": [
        commit(2, 3, {A: 1, B: None}, {A: 20, B: 20}, "unknown"),
        read(4, 5, A, 20, 2),
        read(6, 7, B),
    ],
    "an unknown write is undone": [UNANSWERED, read(4, 5, A, 20, 2), read(6, 7, A, 10, 1)],
    "an unknown write has two revisions": [UNANSWERED, read(4, 5, A, 20, 2), read(6, 7, A, 20, 3)],
    "an unknown write ignores its condition": [
        commit(2, 3, {A: None}, {A: 20}, "unknown"),
        read(4, 5, A, 20, 2),
    ],
    "an unknown write that nobody read leaves the key absent": [
        UNANSWERED,
        commit(4, 5, {A: None}, {A: 30}, 3),
    ],
}


@pytest.mark.parametrize("case", ALLOWED)
def test_it_passes(check, case):
    count = 1 + len(ALLOWED[case])
    assert check([CREATED, *ALLOWED[case]]) == (
        0,
        f"{count} operations on 1 pairs of keys are linearizable\n",
    )


@pytest.mark.parametrize("case", FORBIDDEN)
def test_it_fails(check, tmp_path, case):
    status, said = check([CREATED] + [it | {"pair": 7} for it in (CREATED, *FORBIDDEN[case])])
    assert (status, said.splitlines()[0]) == (1, "pair 7 is not linearizable")
    assert (tmp_path / "pair7.html").exists()


def long_history(count):
    """What a sound store tells clients who overlap, and who often get no answer."""
    chance, revisions = random.Random(1), itertools.count(1)
    keys, seen = {A: (None, None), B: (None, None)}, [{A: None, B: None} for _ in range(9)]
    for number in range(count):
        # It takes effect at 100 times its number.
        span = (100 * number - chance.randrange(500), 100 * number + chance.randrange(500))
        known, key = chance.choice(seen), chance.choice([A, B])
        if chance.random() < 0.6:
            known[key] = keys[key][1]
            yield read(*span, key, *keys[key])
            continue
        conditions = {it: known[it] for it in chance.choice([[key], [A, B]])}
        writes = {it: None if known[it] and chance.random() < 0.3 else number for it in conditions}
        is_answered, outcome = chance.random() < 0.95, "rejected"
        holds = all(keys[it][1] == revision for it, revision in conditions.items())
        if holds and (is_answered or chance.random() < 0.5):
            outcome = next(revisions)
            keys |= {it: (to, None if to is None else outcome) for it, to in writes.items()}
        yield commit(*span, conditions, writes, outcome if is_answered else "unknown")


def test_it_finds_one_stale_read_late_in_a_long_history_with_unknown_outcomes(check):
    history = list(long_history(1500))
    assert sum(it.get("outcome") == "unknown" for it in history) > 15
    assert check(history)[0] == 0
    old = next(it for it in history[1300:] if it.get("value"))
    status, said = check([*history, old | {"began_ns": 145_000, "ended_ns": 145_001}])
    assert (status, said.splitlines()[0]) == (1, "pair 0 is not linearizable")


def test_a_search_that_takes_too_long_fails(check):
    # Any of these may come before any other, and no order explains the last.
    overlapping = [read(2, 3, A, 10, 1)] * 60
    status, said = check([CREATED, *overlapping, read(4, 5, A)], "-limit=50ms")
    assert (status, said) == (1, "pair 0 has no verdict after 50ms\n")


@pytest.mark.parametrize(
    "history",
    [
        [],
        [read(0, 1, 2)],
        [read(1, 0, A)],
        [read(0, 1, A, 10)],
        [CREATED | {"outcome": "maybe"}],
        [CREATED | {"revision": None}],
        [CREATED | {"lease": 1}],
    ],
)
def test_what_is_no_history_is_refused(check, history):
    assert check(history)[0] == 2
