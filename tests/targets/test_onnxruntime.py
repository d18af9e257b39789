import onnxruntime
import pytest

from qiln.errors import OptionError, TargetError
from qiln.targets.onnxruntime import session as ort_session
from tests.support.oracle import assert_logits_match, reference_logits
from tests.targets.platforms import CTX_LEN, ORT, random_ids


def test_providers_that_may_not_scatter_in_place_swap_two_caches(tiny_llama, monkeypatch):
    monkeypatch.setattr(ort_session, "SCATTER_IN_PLACE", set())
    ids = random_ids(CTX_LEN)
    with ORT.open(tiny_llama, providers=["CPUExecutionProvider"]) as llm:
        assert_logits_match(llm.logits(ids), reference_logits(tiny_llama, ids))


def test_an_unknown_provider_is_refused_with_those_that_exist(tiny_llama):
    with pytest.raises(OptionError, match=r"NoSuchProvider.*has .*CPUExecutionProvider"):
        ORT.open(tiny_llama, providers=["NoSuchProvider"])


def test_a_provider_that_fails_to_start_is_not_replaced_in_silence(tiny_llama, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: [])
    with pytest.raises(TargetError, match="could not start CPUExecutionProvider"):
        ORT.open(tiny_llama)
