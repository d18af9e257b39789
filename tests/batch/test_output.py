from dataclasses import field, make_dataclass

from qiln import Sampling
from qiln.batch.prompts import BadLine, Entry
from qiln.batch.records import _digest_text


def with_more(base):
    more = [("later", int, 0), ("listed", list, field(default_factory=list))]
    return make_dataclass(base.__name__, more, bases=(base,), frozen=True)


def test_a_later_field_changes_a_digest_only_when_it_is_set():
    entry, sampling = with_more(Entry), with_more(Sampling)
    released = _digest_text(Entry(1, "a", Sampling(top_k=2)))
    assert _digest_text(entry(1, "a", sampling(top_k=2))) == released
    assert _digest_text(entry(1, "a", sampling(top_k=2, later=1))) != released
    assert _digest_text(entry(1, "a", sampling(top_k=2), listed=[1])) != released


def test_a_bad_line_is_spelled_as_released():
    assert _digest_text(BadLine(2, "\xe9")) == r"BadLine(line=2, problem='\xe9', id=None)"
