import onnxruntime
import pytest

import qiln
from qiln.errors import OptionError, TargetError
from qiln.targets.cpu import machine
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


def test_exports_that_differ_only_in_their_files_name(tiny_llama, tmp_path):
    ids = random_ids(3)
    for name in ("one", "other"):
        with ORT.open(
            qiln.export(tiny_llama, tmp_path / name / f"{name}.onnx"), max_batch=len(name)
        ) as llm:
            assert_logits_match(llm.logits(ids), reference_logits(tiny_llama, ids))


def test_the_default_threads_follow_what_the_process_is_allowed(tiny_llama, monkeypatch):
    monkeypatch.setattr(machine, "cpu_allowance", lambda: 1)
    with ORT.open(tiny_llama, threads=None) as llm:
        assert llm.runner.session._session.get_session_options().intra_op_num_threads == 1
