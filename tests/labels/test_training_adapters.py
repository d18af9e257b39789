"""`qiln train` on a decoder, against transformers and PEFT."""

import json
from pathlib import Path

import numpy as np
import pytest

from qiln import LLM, Sampling
from qiln.pipeline import recipe_for
from qiln.training import resuming
from qiln.training.adapter import AdapterOptions, _intake
from qiln.training.examples import Conversation, Example
from qiln.training.turns import NO_LOSS, TurnReader
from tests.labels.conftest import TEMPLATE, tickets, write_csv

TABLE = "--prompts-file=known.csv", "--prompt-template={Body}", "--reply-column=Team"
FORGETFUL = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CHAT = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "first", "reasoning_content": "hm"},
    {"role": "user", "content": "two"},
    {"role": "assistant", "content": "second"},
]


def peft_logits(base, adapter, ids):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, Path(adapter).absolute()).eval()
    assert model.active_peft_config.base_model_name_or_path == str(base)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def assert_served_as_peft(base, adapter, prompt):
    with LLM(base, weights="exact", kv="float32", adapters={"new": adapter}) as llm:
        got, plain = llm.logits(prompt, "new"), llm.logits(prompt)
        want = peft_logits(base, adapter, llm.tokenize(prompt))
    assert np.abs(got - want).max() < 1e-3 * np.abs(want).max() < np.abs(plain - want).max() / 10


@pytest.mark.parametrize("template", [TEMPLATE, FORGETFUL], ids=["plain", "forgetful"])
def test_loss_is_on_replies_after_the_prompts_of_serving(tiny_llama, template):
    intake = _intake(recipe_for(tiny_llama), AdapterOptions(chat_template=template))
    sequences = TurnReader(intake, "Be brief.", False, {}).read(Conversation(1, CHAT))
    forgets = template == FORGETFUL
    assert len(sequences) == 1 + forgets
    system = {"role": "system", "content": "Be brief."}
    with LLM(tiny_llama, threads=1, chat_template=template) as llm:
        for place, tokens in ((1, sequences[0]), (3, sequences[-1])):
            asked = llm.tokenize([system, *CHAT[:place]])
            assert tokens.input_ids[: len(asked)] == asked
            assert tokens.labels[len(asked) - 1] == NO_LOSS != tokens.labels[len(asked)]
    learnt = [token for each in sequences for token in each.labels if token != NO_LOSS]
    assert intake.tokenizer.decode(learnt) == "<think>hm</think>" * forgets + "firstsecond"
    assert sum(token in intake.stop_ids for token in learnt) == 2 and learnt[-1] in intake.stop_ids


def test_a_raw_prompt_is_continued(tiny_llama):
    intake = _intake(recipe_for(tiny_llama), AdapterOptions())
    (tokens,) = TurnReader(intake, None, True, {}).read(Example(1, "one and", " two"))
    asked = intake.tokenizer.encode("one and")
    assert tokens.input_ids[: len(asked)] == asked and tokens.labels.count(NO_LOSS) == len(asked)
    assert intake.tokenizer.decode(tokens.labels[len(asked) :]) == " two"
    assert tokens.labels[-1] in intake.stop_ids


def test_an_adapter_learns_and_is_served_as_peft_runs_it(qiln, tiny_llama):
    chats = [
        {"source": "x", "messages": [CHAT[0] | {"content": text}, CHAT[3] | {"content": team}]}
        for text, team in tickets(60)
    ]
    lines = [*map(json.dumps, chats), "{oops", json.dumps({"messages": CHAT[:1]})]
    Path("chats.jsonl").write_text("\n".join(lines))
    flags = "--prompts-file=chats.jsonl", "--out=out", "--learning-rate=0.01", "--json"
    status, out, err = qiln("train", tiny_llama, *flags)
    trained = json.loads(out)
    assert status == 0 and trained["loss_after"] < trained["loss_before"] / 2
    assert "(61): not valid JSON" in err and "(62): it has no assistant" in err and " left\n" in err
    assert {file.name for file in Path("out").iterdir()} == {
        *("adapter_config.json", "adapter_model.safetensors", ".qiln-training"),
    }
    assert_served_as_peft(tiny_llama, "out", CHAT[:1])


def test_a_stopped_run_ends_with_the_same_weights(qiln, tiny_gpt2, monkeypatch):
    from safetensors.numpy import load_file

    write_csv("known.csv", tickets(30))
    command = "train", tiny_gpt2, *TABLE, "--epochs=2"
    assert qiln(*command, "--out=whole")[0] == 0
    save = resuming.Resuming.on_save

    def save_until_stopped(self, args, state, *rest, **others):
        if state.global_step == 6:  # half of this checkpoint is written
            raise KeyboardInterrupt
        save(self, args, state, *rest, **others)
        self._due = 0

    with monkeypatch.context() as patch:
        patch.setattr(resuming, "SAVE_SECONDS", 0)
        patch.setattr(resuming.Resuming, "on_save", save_until_stopped)
        assert qiln(*command, "--out=out")[0] == 130
    status, _, err = qiln(*command, "--out=out")
    assert status == 0 and "carrying on after step 5" in err
    got, want = (load_file(f"{name}/adapter_model.safetensors") for name in ("out", "whole"))
    assert all(np.allclose(got[name], want[name], atol=1e-7) for name in want)
    assert not list(Path("out").rglob("checkpoint-*"))
    assert len({file.stat().st_mode for file in Path("out").glob("adapter_*")}) == 1


@pytest.mark.parametrize("save_seconds", [0, 1000], ids=["checkpoint", "result"])
def test_a_disk_that_refuses_the_weights_is_named(qiln, tiny_gpt2, monkeypatch, save_seconds):
    from peft import peft_model

    save = peft_model.safe_save_file
    monkeypatch.setattr(resuming, "SAVE_SECONDS", save_seconds)
    monkeypatch.setattr(peft_model, "safe_save_file", lambda t, path, **_: save(t, f"{path}/no/x"))
    write_csv("known.csv", tickets(30))
    status, _, err = qiln("train", tiny_gpt2, *TABLE, "--epochs=1", "--out=out")
    assert status and "cannot write to out" in err and "No such file" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (TABLE[:1], "name the answers with --reply-column"),
        ((*TABLE, "--ctx-len=4"), "30 rows are left out (2, 3, 4, ...): over 4 tokens"),
        ((*TABLE, "--weights=q6"), "--weights has no part"),
        ((*TABLE, "--epochs=0"), "epochs must be above 0"),
        ((*TABLE, "--target-modules=nothing"), "PEFT refuses"),
    ],
)
def test_refusals(qiln, tiny_llama, flags, message):
    write_csv("known.csv", tickets(30))
    status, _, err = qiln("train", tiny_llama, *flags, "--out=out")
    assert status == 2 and message in err and not Path("out").exists()


@pytest.mark.slow
def test_smollm2_learns_what_it_could_not_do(qiln):
    """To write a date that is given in words as YYYY-MM-DD."""
    from datetime import date, timedelta

    base, rng = "HuggingFaceTB/SmolLM2-135M-Instruct", np.random.default_rng(0)
    days = [date(1950, 1, 1) + timedelta(int(n)) for n in rng.choice(30_000, 300, replace=False)]
    rows = [(f"{day.day} {day:%B %Y}", day.isoformat()) for day in days]
    write_csv("known.csv", rows[50:])
    status, out, err = qiln("train", base, *TABLE, "--system=Date:", "--epochs=1", "--out=out")
    assert status == 0, err
    system = {"role": "system", "content": "Date:"}
    chats = [[system, {"role": "user", "content": text}] for text, _ in rows[:50]]
    asking = [[CHAT[0] | {"content": f"Write {text} as YYYY-MM-DD."}] for text, _ in rows[:50]]
    with LLM(base, adapters={"dates": "out"}) as llm:

        def accuracy(prompts, adapter):
            results = llm.generate(prompts, Sampling(max_tokens=12), adapter)
            return np.mean([x.text == want for x, (_, want) in zip(results, rows, strict=False)])

        before, after = max(accuracy(chats, None), accuracy(asking, None)), accuracy(chats, "dates")
    print(f"{out}right before: {before}, after: {after}")
    assert before < 0.2 and after > 0.85, (before, after)
    assert_served_as_peft(base, "out", chats[0])
