"""A small seeded mutator for fuzzing Qiln's own readers.

By default each test runs a few fixed rounds. With QILN_FUZZ_SECONDS set, it runs for that much CPU
time instead, and QILN_FUZZ_SEED moves it to other inputs.
"""

import copy
import itertools
import os
import random
import time

from qiln.errors import QilnError

ODD_NUMBERS = (0, 1, -1, 2, 3, 7, 31, 33, 255, 2**16, 2**31 - 1, 2**31, -(2**31), 2**63, 10**30)
ODD_VALUES = (
    *ODD_NUMBERS,
    *(None, True, False, 0.5, -1e-9, 1e300, float("nan"), float("inf")),
    *("", "x", "1", "../x", "/", "a\0b", "\ud800", "x" * 300),
    *([], {}, [[]], [None], [1, "x"], {"x": 1}),
)
ODD_BYTES = (b"\0", b"\xff", b"\xff" * 8, b"\0" * 8, b"\x80", b"\xef\xbb\xbf", b"\r\n", b'"', b"[")


def fuzz(attempt, *, rounds=200, refusals=(QilnError,)):
    """Calls `attempt(rng)` over and over. It may return or be refused, and nothing else.

    Returns how many rounds were accepted and how many refused.
    """
    seconds = float(os.environ.get("QILN_FUZZ_SECONDS") or 0)
    first = int(os.environ.get("QILN_FUZZ_SEED") or 0)
    deadline = time.process_time() + seconds
    accepted = refused = 0
    for seed in itertools.count(first):
        if seed - first >= rounds and (not seconds or time.process_time() > deadline):
            break
        try:
            attempt(random.Random(seed))
            accepted += 1
        except refusals as refusal:
            assert str(refusal), f"a refusal without a message; QILN_FUZZ_SEED={seed} repeats it"
            refused += 1
        except Exception as error:
            raise AssertionError(f"{error!r}; QILN_FUZZ_SEED={seed} repeats it") from error
    return accepted, refused


def mutate_bytes(rng, data, *, within=None):
    """Makes one to three small changes, in the first `within` bytes if that is given."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 3))):
        at = rng.randrange(min(len(data), within or len(data)) or 1)
        span, odd = rng.choice((1, 2, 4, 8, 64)), rng.choice(ODD_BYTES)
        change = rng.choice(("flip", "digit", "overwrite", "insert", "delete", "repeat", "cut"))
        if change == "flip" and data:
            data[at] ^= 1 << rng.randrange(8)
        elif change == "digit":
            data[at : at + 1] = b"%d" % rng.randrange(10)
        elif change == "overwrite":
            data[at : at + len(odd)] = odd
        elif change == "insert":
            data[at:at] = odd
        elif change == "delete":
            del data[at : at + span]
        elif change == "repeat":
            data[at:at] = data[at : at + span]
        else:
            del data[at:]
    return bytes(data)


def mutate_json(rng, value):
    """Returns a copy with one to three values replaced, nudged, moved, repeated or dropped."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice((1, 1, 2, 3))):
        holder, key = _pick_place(rng, root)
        old, change = holder[key], rng.random()
        if change < 0.15 and holder is not root:
            del holder[key]
        elif change < 0.2 and isinstance(holder, list) and holder is not root:
            holder.insert(key, copy.deepcopy(old))
        elif change < 0.35:
            other, other_key = _pick_place(rng, root)
            holder[key] = copy.deepcopy(other[other_key])
        elif change < 0.7 and type(old) is int:
            holder[key] = rng.choice((old + 1, old - 1, old * 2, old // 2, rng.choice(ODD_NUMBERS)))
        else:
            holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return root[0]


def _pick_place(rng, root):
    """Walks down from the top, so that a long list does not draw all the attention."""
    holder, key = root, 0
    while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.93:
        holder = holder[key]
        key = rng.choice(list(holder)) if isinstance(holder, dict) else rng.randrange(len(holder))
    return holder, key
