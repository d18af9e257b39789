"""A `Record` behaves as the dataclass that generates its own methods."""

from dataclasses import field, make_dataclass

from qiln.record import Record


def point(*bases):
    fields = ["x", ("note", str, field(default="", compare=False, repr=False))]
    return make_dataclass("Point", fields, bases=bases, frozen=True, eq=not bases, repr=not bases)


def test_equality_hash_and_repr():
    ours, theirs = point(Record), point()
    assert ours(1, "a") == ours(1, "b") != ours(2, "b")
    assert ours(1) != point(Record)(1) and ours(1) != (1,)
    assert hash(ours(1, "a")) == hash(theirs(1, "b"))
    assert repr(ours("1", "a")) == repr(theirs("1", "a"))
