"""What the fixed-shape targets choose by default, and what they refuse."""

import subprocess
import sys
from dataclasses import replace

import pytest

import qiln
from qiln import LLM, Sampling
from qiln.errors import CapacityError, OptionError, TargetError
from qiln.info import GraphInfo, KvShape, ModelInfo
from qiln.options import OPTION_NAMES, Options
from qiln.targets import get_target
from tests.support.oracle import reference_greedy

TARGETS = ("onnxruntime", "torch", "qaic")
DECODER = GraphInfo("decoder", ("input_ids",), {"logits": 300}, kv=(KvShape(2, 16),))
INFO = ModelInfo("tiny", 300, 4096, 8192, (DECODER,), (), 0, "float32")
OWNERS = {
    "threads": (2, {"onnxruntime", "torch"}),
    "devices": ([0, 1], {"qaic"}),
    "kv_memory": (1 << 20, set()),
    "providers": (["CPUExecutionProvider"], {"onnxruntime"}),
    "torch_device": ("cpu", {"torch"}),
    "cores": (4, {"qaic"}),
    "mos": (2, {"qaic"}),
    "depth_first": (True, {"qaic"}),
    "compiler_options": ({"ols": 2}, {"qaic"}),
    "draft_lengths": ([0, 3], {"qaic"}),
    "sdk_version": ("1.22", {"qaic"}),
    "compiler_files_digest": ("0", {"qaic"}),
    "calibration": ("text.txt", set()),
    "calibration_digest": ("0", set()),
    "emit_only": (True, {"qaic"}),
}


def resolve(target, info=INFO, **options):
    return get_target(target).resolve(Options.parse(target=target, **options), info)


@pytest.mark.parametrize("target", TARGETS)
def test_each_option_is_kept_or_refused_by_name(target):
    shared = {"target", "weights", "kv", "ctx_len", "max_batch", "prefill_chunk"}
    assert set(OPTION_NAMES) == {*shared, "continuous_batching", "max_image_pixels", *OWNERS}
    for name, (value, owners) in OWNERS.items():
        if target in owners:
            resolved = resolve(target, **{name: value})
            assert getattr(resolved, name) == getattr(Options.parse(**{name: value}), name)
            assert get_target(target).resolve(resolved, INFO) == resolved
        else:
            with pytest.raises(OptionError, match=f"{target} target cannot honour {name}"):
                resolve(target, **{name: value})


@pytest.mark.parametrize(
    ("target", "options", "complaint"),
    [
        ("onnxruntime", {"weights": "mxfp6"}, "weights='mxfp6'; choose exact"),
        ("onnxruntime", {"kv": "float16"}, "kv='float16'; choose float32"),
        ("torch", {"kv": "mxint8"}, "kv='mxint8'; choose float32 or float16"),
        ("torch", {"ctx_len": 8193}, "8193 is beyond the 8192"),
        ("torch", {"continuous_batching": True}, "export again with continuous_batching=True"),
        ("qaic", {"weights": "int4"}, "choose mxfp6 or exact"),
        ("qaic", {"kv": "float32"}, "choose float16 or mxint8"),
        ("qaic", {"cores": 17}, "cores=17"),
        ("qaic", {"cores": 4, "mos": 8}, "mos=8"),
        ("qaic", {"devices": range(17)}, "16 at most"),
        ("qaic", {"compiler_options": {"aic_num_cores": 2}}, "follows cores"),
        ("qaic", {"compiler_options": {"a b": 2}}, "cannot be a compiler flag"),
        ("qaic", {"compiler_options": {"a_b": 1, "a-b": 2}}, "twice"),
    ],
)
def test_values_that_cannot_be_honoured(target, options, complaint):
    with pytest.raises(OptionError, match=complaint):
        resolve(target, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_the_graph_form_follows_the_batch(target):
    def form(**options):
        return get_target(target).graph_form(Options(**options))

    assert (form(max_batch=1), form(max_batch=2)) == ("plain", "slots")
    assert form(max_batch=2, continuous_batching=False) == "plain"
    assert form(max_batch=1, continuous_batching=True) == "slots"


def test_default_lengths_fit_the_model():
    resolved = resolve("torch", replace(INFO, trained_context=40))
    assert (resolved.ctx_len, resolved.prefill_chunk) == (40, 40)


def test_a_cacheless_graph_has_one_window():
    info = replace(INFO, graphs=(replace(DECODER, form="cacheless"),))
    assert resolve("torch", info, prefill_chunk=24).ctx_len == 24
    assert resolve("torch", info, ctx_len=500).prefill_chunk == 500
    with pytest.raises(OptionError, match="one window"):
        resolve("torch", info, ctx_len=32, prefill_chunk=8)


@pytest.mark.parametrize("target", ["onnxruntime", "torch"])
def test_a_package_made_with_defaults_runs_without_its_export(target, tiny_gpt2, tmp_path):
    onnx = qiln.export(tiny_gpt2, tmp_path / "export")
    package = qiln.compile(onnx, tmp_path / "package", target=target)
    onnx.parent.rename(tmp_path / "gone")
    with LLM(package.rename(tmp_path / "moved")) as llm:
        (result,) = llm.generate([[5, 6, 7]], Sampling(max_tokens=5, ignore_eos=True))
    assert result.token_ids == reference_greedy(tiny_gpt2, [5, 6, 7], 5)


@pytest.mark.parametrize("target", ["onnxruntime", "torch"])
def test_a_missing_library_names_its_extra(target, tiny_gpt2, monkeypatch):
    monkeypatch.setitem(sys.modules, target, None)
    with pytest.raises(TargetError, match=rf"pip install 'qiln\[{target}\]'"):
        LLM(tiny_gpt2, target=target)


@pytest.mark.parametrize("target", ["onnxruntime", "torch"])
def test_a_cache_that_no_machine_could_hold_says_what_to_lower(target, tiny_llama):
    with pytest.raises(CapacityError, match="lower max_batch"):
        LLM(tiny_llama, target=target, max_batch=2**16, ctx_len=2**24)


def test_importing_a_target_imports_none_of_its_libraries():
    program = (
        f"import sys; from qiln.targets import get_target; [get_target(t) for t in {TARGETS}]; "
        "print(sorted({'torch', 'onnxruntime', 'onnx', 'onnx_ir'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
