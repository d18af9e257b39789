import json
import shutil
import subprocess
import sys
import threading
import time

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import qiln
from qiln.adapters.reader import fetch_adapter
from qiln.checkpoint.hub import Hub, locate
from qiln.errors import CheckpointError, OptionError, UnsupportedError
from qiln.pipeline import content_key
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_model, tiny_multimodal
from tests.support.files import contents, edit_json

NAME = "owner/tiny"


def download_as_another_program(checkpoint, pattern="*"):
    for path in checkpoint.glob(pattern):
        huggingface_hub.hf_hub_download(NAME, path.name, cache_dir=Hub().downloads())


def test_only_needed_files_are_downloaded(server, checkpoint, tmp_path):
    (checkpoint / "model.safetensors").unlink()
    tiny_model().save_pretrained(checkpoint, max_shard_size="200KB")
    needed = sorted(path.name for path in checkpoint.iterdir())
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "vocab.json"):
        (checkpoint / name).write_text("unwanted")
    server.publish(NAME, checkpoint)
    qiln.export(NAME, cache_dir=tmp_path / "elsewhere")
    assert sorted(server.downloads) == needed
    assert not (tmp_path / "downloads").exists()
    # The hub's own client finds the same download.
    config = huggingface_hub.try_to_load_from_cache(NAME, "config.json", tmp_path / "elsewhere")
    assert isinstance(config, str)


def test_a_warm_start_asks_nothing_and_imports_nothing_heavy(server, checkpoint):
    server.publish(NAME, checkpoint)
    qiln.compile(NAME)
    server.requests.clear()
    script = (
        "import sys; from qiln.cli import main\n"
        f"assert main(['run', {NAME!r}, 'Hi', '--max-tokens', '1', '--threads', '1']) == 0\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    report = done.stderr.decode()
    assert "starting from the cached package" in report
    heavy = "huggingface_hub onnx onnx_ir ml_dtypes tqdm filelock asyncio torch transformers"
    unused = "safetensors qiln.models qiln.graph qiln.lora qiln.llm.adapter_loading qiln.batch"
    assert not {*heavy.split(), *unused.split()} & set(report.split())
    assert server.requests == []


def test_the_cache_outlives_the_download(server, checkpoint, tmp_path, capsys):
    server.publish(NAME, checkpoint)
    package = qiln.compile(NAME)
    shutil.rmtree(tmp_path / "downloads")
    server.requests.clear()
    assert qiln.compile(NAME) == package
    assert server.requests == []
    with pytest.raises(CheckpointError, match="offline"):
        qiln.compile(NAME, weights="int8", offline=True)
    assert qiln.compile(NAME, weights="int8") != package
    assert server.requests

    qiln.export(NAME)
    shutil.rmtree(tmp_path / "downloads")
    server.requests.clear()
    capsys.readouterr()
    assert qiln.compile(NAME, weights="exact") != package
    assert "starting from the cached export" in capsys.readouterr().err
    assert server.requests == []


@pytest.mark.parametrize("files", ["*", "config.json"])
def test_a_newer_download_by_another_program_is_followed(server, checkpoint, files):
    server.publish(NAME, checkpoint)
    old = qiln.compile(NAME)
    edit_json(checkpoint / "config.json", rms_norm_eps=0.1)
    server.publish(NAME, checkpoint)
    assert qiln.compile(NAME) == old
    download_as_another_program(checkpoint, files)
    assert qiln.compile(NAME) != old


@pytest.mark.parametrize("downloaded", ["*", "*.json"])
def test_a_gated_newer_commit_leaves_the_shared_cache_as_it_was(server, checkpoint, downloaded):
    server.publish(NAME, checkpoint)
    download_as_another_program(checkpoint, downloaded)
    before = contents(Hub().downloads())
    edit_json(checkpoint / "config.json", rms_norm_eps=0.1)
    server.publish(NAME, checkpoint, token="open-sesame")
    if downloaded == "*":
        assert qiln.export(NAME).exists()
    else:
        with pytest.raises(CheckpointError, match="is gated"):
            qiln.export(NAME)
    assert contents(Hub().downloads()) == before


@pytest.mark.parametrize("newer", [{"rms_norm_eps": 0.1}, {"model_type": "unheard-of"}])
def test_another_programs_files_stay_reachable_offline(server, checkpoint, newer):
    (checkpoint / "extra.txt").write_text("only the other program wants this")
    commit = server.publish(NAME, checkpoint)
    download_as_another_program(checkpoint, "extra.txt")
    edit_json(checkpoint / "config.json", **newer)
    server.publish(NAME, checkpoint)
    qiln.export(NAME)
    for file in ("extra.txt", "model.safetensors"):
        assert commit in huggingface_hub.try_to_load_from_cache(NAME, file, Hub().downloads())


def test_a_refused_first_download_writes_nothing(server, checkpoint):
    server.publish(NAME, checkpoint, token="open-sesame")
    with pytest.raises(CheckpointError, match="is gated"):
        qiln.export(NAME)
    assert contents(Hub().downloads()) == {}


def test_a_busy_hub_is_asked_again(server, checkpoint, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.publish(NAME, checkpoint)
    server.refusals = [429] * 20
    with pytest.raises(CheckpointError, match=r"HTTP 429 .* try again later"):
        qiln.export(NAME)
    server.refusals = [429, 503]
    assert qiln.export(NAME).exists()


def test_revisions_are_kept_apart(server, checkpoint):
    server.publish(NAME, checkpoint)
    edit_json(checkpoint / "config.json", rms_norm_eps=0.1)
    commit = server.publish(NAME, checkpoint, "v2")
    main, second = qiln.export(NAME), qiln.export(NAME, revision="v2")
    assert main != second
    assert qiln.export(NAME, revision=commit, offline=True) == second
    assert qiln.export(NAME, offline=True) == main
    with pytest.raises(CheckpointError, match="no revision 'v3'"):
        qiln.export(NAME, revision="v3")
    with pytest.raises(OptionError, match="local folder"):
        qiln.export(checkpoint, revision="v2")


def test_a_gated_model_needs_its_token_which_is_never_kept(server, checkpoint, tmp_path, capsys):
    server.publish(NAME, checkpoint, token="open-sesame")
    with pytest.raises(CheckpointError, match=r"is gated.*--token"):
        qiln.export(NAME)
    qiln.compile(NAME, token="open-sesame")
    assert not any(b"open-sesame" in data for data in contents(tmp_path).values())
    assert "open-sesame" not in capsys.readouterr().err + repr(Hub("open-sesame"))


def test_offline_mode_asks_nothing(server, checkpoint, monkeypatch):
    server.publish(NAME, checkpoint)
    with pytest.raises(CheckpointError, match="offline mode is on"):
        qiln.export(NAME, offline=True)
    locate(NAME, ["config.json"])
    server.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(CheckpointError, match="offline mode is on"):
        qiln.export(NAME)
    assert server.requests == []


def test_a_partial_download_is_completed(server, checkpoint):
    server.publish(NAME, checkpoint)
    locate(NAME, ["config.json", "*.safetensors"])
    assert (qiln.export(NAME).parent / "tokenizer.json").exists()


def test_without_a_network_only_downloaded_models_work(server, checkpoint, tmp_path):
    server.publish(NAME, checkpoint)
    download_as_another_program(checkpoint)
    server.stop()
    assert qiln.export(NAME).exists()
    with pytest.raises(CheckpointError, match="cannot reach the hub to fetch owner/other"):
        qiln.export("owner/other")


def test_unknown_names(server, tmp_path):
    with pytest.raises(CheckpointError, match=r"owner/nothing is neither .* check the spelling"):
        qiln.export("owner/nothing")
    server.requests.clear()
    for name in ("./nothing", str(tmp_path / "nothing"), tmp_path / "nothing", "a/b/c", ""):
        with pytest.raises(CheckpointError, match="there is no folder"):
            qiln.export(name)
    assert server.requests == []


@pytest.mark.parametrize(
    ("config", "weights", "words"),
    [
        ({"model_type": "mamba"}, "model.safetensors", "mamba"),
        ({"quantization_config": {"quant_method": "hqq"}}, "model.safetensors", "quantised.*hqq"),
        (
            {"model_type": "own", "auto_map": {"AutoModelForCausalLM": "own.Model"}},
            "model.safetensors",
            "remote code",
        ),
        ({}, "pytorch_model.bin", r"pickled[\s\S]*save_pretrained"),
    ],
)
def test_what_is_unsupported_is_refused_before_its_weights(
    server, checkpoint, home, config, weights, words
):
    edit_json(checkpoint / "config.json", **config)
    (checkpoint / "model.safetensors").rename(checkpoint / weights)
    server.publish(NAME, checkpoint)
    for model in (NAME, checkpoint):
        with pytest.raises(UnsupportedError, match=words):
            qiln.compile(model)
    assert server.downloads == ["config.json"]
    assert not (home / "exports").exists()


def test_the_line_that_resaves_a_pickle_works(checkpoint, tmp_path, monkeypatch):
    (checkpoint / "model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), checkpoint / "pytorch_model.bin")
    with pytest.raises(UnsupportedError) as refusal:
        qiln.export(checkpoint)
    monkeypatch.chdir(tmp_path)
    exec(str(refusal.value).splitlines()[1], {})
    assert (qiln.export("resaved").parent / "tokenizer.json").exists()


def test_a_hub_models_content_key_is_its_commit_and_needs_no_download(server, checkpoint, tmp_path):
    commit = server.publish(NAME, checkpoint)
    assert content_key(NAME, Hub()) == commit and server.downloads == []
    qiln.compile(NAME)
    assert content_key(NAME, Hub()) == commit
    shutil.rmtree(tmp_path / "downloads")
    assert content_key(NAME, Hub(offline=True)) == commit


def test_weights_are_downloaded_on_the_thread_that_ctrl_c_reaches(server, checkpoint, monkeypatch):
    threads, download = {}, huggingface_hub.hf_hub_download

    def recording(name, file, **options):
        threads[file] = threading.current_thread()
        return download(name, file, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", recording)
    server.publish(NAME, checkpoint)
    qiln.export(NAME)
    assert threads["model.safetensors"] is threading.current_thread()


def test_shards_that_hold_only_a_tower_are_not_downloaded(server, tmp_path):
    folder = tiny_multimodal(tmp_path / "seeing", "gemma3")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"{'tower' if 'vision' in name else 'text'}.safetensors" for name in tensors}
    for file in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    server.publish(NAME, folder)
    export = qiln.export(NAME)
    assert "text.safetensors" in server.downloads and "tower.safetensors" not in server.downloads
    assert qiln.export(NAME, offline=True) == export
    data = "model.onnx.data"
    assert (export.parent / data).read_bytes() == (qiln.export(folder).parent / data).read_bytes()


def test_an_adapter_comes_with_the_names_of_its_labels(server, checkpoint, tmp_path):
    folder = tiny_adapter(checkpoint, tmp_path / "adapter")
    (folder / "config.json").write_text('{"id2label": {"0": "no", "1": "yes"}}')
    server.publish(NAME, folder)
    assert "yes" in (fetch_adapter(NAME).folder / "config.json").read_text()
