import json
import logging
import shutil

import pytest

import QEfficient
import qiln
from QEfficient import utils
from QEfficient.utils import _utils, cache, constants, hash_utils
from tests.checkpoint.conftest import server  # noqa: F401
from tests.support.checkpoints import EOS, tiny_config
from tests.support.qefficient import refused


def test_padding_check_and_fix(tokenizer):
    tokenizer.pad_token, tokenizer.padding_side = None, "left"
    utils.padding_check_and_fix(tokenizer)
    assert (tokenizer.pad_token_id, tokenizer.padding_side) == (EOS, "right")


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("llama", [3, 2, 7, 16]),
        ("gpt2", [3, 4, 7, 16]),
        ("gemma", [3, 2, 7, 32]),
        ("falcon", [3, 1, 7, 16]),
    ],
)
def test_sizes_from_a_config(family, shape):
    assert utils.get_padding_shape_from_config(tiny_config(family), 3, 7) == shape
    assert utils.get_num_layers_from_config(tiny_config(family)) == 2


def test_load_hf_tokenizer(tiny_llama, tmp_path):
    assert utils.load_hf_tokenizer is _utils.load_hf_tokenizer
    assert utils.load_hf_tokenizer(tiny_llama, padding_side="left").padding_side == "left"
    with refused(Exception, "no tokenizer"):
        utils.load_hf_tokenizer(tmp_path)


def test_a_tokenizers_own_code_is_never_run(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").unlink()
    with refused(Exception, "cannot load the tokenizer"):
        utils.load_hf_tokenizer(folder)
    assert not (tmp_path / "ran").exists()


def test_hf_download(server, tmp_path):  # noqa: F811
    for name in ("config.json", "model.safetensors", "model.bin", "onnx/model.json"):
        (file := tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    commit = server.publish("some/model", tmp_path / "model", token="secret")
    folder = utils.hf_download("some/model", tmp_path, "secret", ["*.json", "*.safe*"], "onnx/")
    assert folder == str(tmp_path / "models--some--model" / "snapshots" / commit)
    assert sorted(server.downloads) == ["config.json", "model.safetensors"]


def test_to_hashable():
    assert cache.to_hashable is hash_utils.to_hashable
    value = {"b": {3, 1, 2}, "a": [1.5, None, {"z": 1, "y": "x"}]}
    assert cache.to_hashable(value) == b'{"a":[1.5,null,{"y":"x","z":1}],"b":[1,2,3]}'
    for number in ("nan", "inf", "-inf"):
        with refused(ValueError, "JSON"):
            cache.to_hashable({"a": float(number)})
    with refused(TypeError, "object"):
        cache.to_hashable(object())


def test_constants_and_small_things():
    assert constants.ONNX_EXPORT_EXAMPLE_BATCH_SIZE == 1
    assert (constants.ONNX_EXPORT_EXAMPLE_SEQ_LEN, constants.ONNX_EXPORT_EXAMPLE_FBS) == (32, 4)
    values = constants.Constants
    assert values.INPUT_STR == ["My name is"]
    assert (values.PROMPT_LEN, values.CTX_LEN, values.SEQ_LEN) == (8, 32, 32)
    assert isinstance(values.CACHE_DIR, str)
    assert utils.logging_utils.logger is logging.getLogger("QEfficient")
    assert utils.device_utils.get_available_device_id() == [0]
    assert QEfficient.__version__ == qiln.__version__
    assert all(hasattr(QEfficient, name) for name in QEfficient.__all__)
