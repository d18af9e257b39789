"""`finetune`, against a plain loop with upstream's schedule."""

import json
from pathlib import Path

import numpy as np
import pytest

from QEfficient._finetune.settings import read_settings
from QEfficient.cloud import finetune
from qiln import LLM, QilnError
from tests.support.encoders import TEXTS, assert_close, reference_scores, scores, tiny_pooled

OUT = Path("training_results_node_rank_0")
ROWS = """
def rows(config, tokenizer, split, context_length):
    count = config.count if split == "train" else 2
    ids = [list(range(5 + n, 12 + 2 * n)) for n in range(count)]
    return [{"input_ids": x, "attention_mask": [1] * len(x), "labels": [-100] + x[1:]} for x in ids]
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def custom(tiny_llama):
    Path("rows.py").write_text(ROWS)
    Path("data.yaml").write_text("preproc_file: rows.py:rows\ncount: 4")
    data = {"dataset": "custom_dataset", "custom_dataset_config": "data.yaml"}
    return {"model_name": str(tiny_llama), "device": "cpu", "lr": 0.01, "lora_dropout": 0, **data}


def test_the_losses_are_those_of_a_plain_loop(custom, tiny_llama):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, set_seed

    schedule = {"num_epochs": 2, "gradient_accumulation_steps": 2, "gamma": 0.5}
    got = finetune.main(**custom, **schedule, intermediate_step_save=2)
    set_seed(42)
    config = LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), config)
    optimizer, want = torch.optim.AdamW(model.parameters(), weight_decay=0), []
    for step in range(8):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.5 ** (step // 4)
        ids = torch.arange(5 + step % 4, 12 + 2 * (step % 4))[None]
        loss = model(input_ids=ids, labels=ids).loss
        want.append(loss.item())
        (loss / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert got["train_step_loss"] == pytest.approx(want, rel=1e-4)
    assert got["last_epoch_train_metric"].item() == pytest.approx(np.exp(np.mean(want[4:])), 1e-3)
    saved = json.loads(Path(got["metrics_filename"]).read_text())
    assert len(saved["val_epoch_loss"]) == 2 and saved["val_step_loss"] == got["eval_step_loss"]
    adapters = {"new": OUT / "complete_epoch_2"}
    with LLM(tiny_llama, weights="exact", kv="float32", adapters=adapters) as llm:
        assert_close(llm.logits(ids[0].tolist(), "new"), model(ids).logits[0].detach().numpy())
    checkpoint = OUT / "trained_weights/epoch_2/step_2"
    resumed = finetune.main(**custom, **schedule, from_peft_checkpoint=str(checkpoint))
    assert resumed["train_step_loss"] == pytest.approx(want[6:], rel=1e-4)


def test_the_command_trains_on_alpaca_without_a_card(tiny_llama, capsys):
    rows = [{"instruction": "Add.", "input": "1" * (n % 2), "output": f"{n}"} for n in range(40)]
    Path("dataset").mkdir()
    Path("dataset/alpaca_data.json").write_text(json.dumps(rows))
    flags = [f"--model-name={tiny_llama}", "--max_train_step", "3", "--save_model", "false"]
    assert finetune.COMMAND.run([*flags, "--train_batch_size=2", "--gradient_checkpointing"]) == 0
    assert "does not train on a card" in capsys.readouterr().err
    (file,) = OUT.iterdir()
    saved = json.loads(file.read_text())
    assert (len(saved["train_step_loss"]), len(saved["val_step_loss"])) == (3, 2)


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_classifier_is_served_as_it_was_trained(tmp_path, monkeypatch, use_peft):
    import datasets

    reviews = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 0, 1, 1]})
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: reviews)
    base, saved = tiny_pooled(tmp_path / "base"), (OUT / "complete_epoch_1").absolute()
    task = {"dataset": "imdb_dataset", "task_mode": "seq_classification", "use_peft": use_peft}
    got = finetune.main(model_name=str(base), device="cpu", lr=0.01, **task)
    model, adapter = (base, saved) if use_peft else (saved, None)
    with LLM(model, weights="exact", adapters=adapter and {"new": adapter}) as llm:
        logits = scores(llm.classify(TEXTS, adapter and "new"))
    assert_close(logits, reference_scores(model, TEXTS, adapter))
    assert got["last_epoch_eval_metric"] == (logits.argmax(axis=1) == [0, 0, 1, 1]).mean()


@pytest.mark.parametrize(
    ("keywords", "kind"),
    [
        ({"enable_ddp": True}, AssertionError),
        ({"enable_pp": True}, NotImplementedError),
        ({"custom_dataset_config": None}, RuntimeError),
        ({"peft_config_file": "data.yaml"}, ValueError),
        ({"dataset": "alpaca_dataset"}, FileNotFoundError),
        ({"num_epoch": 2}, TypeError),
    ],
)
def test_refusals_have_upstreams_types(custom, keywords, kind):
    with pytest.raises(kind):
        finetune.main(**custom | keywords)


def test_a_folder_of_upstreams_is_kept(custom):
    (OUT / "complete_epoch_1").mkdir(parents=True)
    (OUT / "complete_epoch_1/adapter_config.json").write_text("{}")
    with pytest.raises(Exception, match="Qiln did not write"):
        finetune.main(**custom)


def test_a_negative_context_length_is_refused():
    with pytest.raises(QilnError, match="context_length"):
        read_settings({"context_length": -1})


@pytest.mark.parametrize(
    ("keywords", "idle"),
    [
        ({"use_peft": False, "r": 4}, "r"),
        ({"from_peft_checkpoint": "earlier", "lora_alpha": 4}, "lora_alpha"),
        ({"custom_dataset_config": "data.yaml"}, "custom_dataset_config"),
        ({"dataset": "gsm8k_dataset", "data_path": "own.json"}, "data_path"),
        ({"train_split": "all", "data_path": "own.json", "r": 4}, "train_split"),
    ],
)
def test_a_setting_that_others_make_idle_is_named(keywords, idle, capsys):
    read_settings(keywords)
    assert capsys.readouterr().err.endswith(f": {idle}\n")
