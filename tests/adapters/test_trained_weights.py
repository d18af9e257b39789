"""Adapters with more than A and B, against unmerged PEFT, alone and in one batch."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from qiln import LLM, AdapterTensors, Sampling
from qiln.adapters.reader import fetch_adapter, read_adapter
from qiln.errors import AdapterError, RequestError
from qiln.runner import Chunk
from tests.support.adapters import random_peft_model, tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    mean_kl,
    model_logits,
    reference_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = [247, 5, 81, 200, 17, 17, 143, 9, 260, 33, 3]
VOCAB, QV, TABLES = 300, ["q_proj", "v_proj"], ["embed_tokens", "lm_head"]
EXACT = {"weights": "exact", "kv": "float32", "ctx_len": 32, "prefill_chunk": 8, "threads": 1}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "gpt2": ("gpt2", {}),  # fused and transposed matrices, and norms with biases
    "gemma2": ("gemma2", {}),  # a scaled embedding, norms with an offset, and capped logits
    "phi": ("phi", {}),  # the head has a bias
    "mixtral": ("mixtral", {}),
}
ADAPTERS = {
    "llama": {
        "dora": {"use_dora": True},
        "dora-rslora-16": {"use_dora": True, "use_rslora": True, "dtype": "bfloat16"},
        "dora-tables": {"use_dora": True, "target_modules": TABLES},
        "saved-tables": {"modules_to_save": TABLES},
        "saved-norms": {"modules_to_save": ["norm", "input_layernorm"]},
        "saved-block": {"modules_to_save": ["mlp"], "target_modules": QV},
        "lora-bias": {"lora_bias": True},
        "tokens": {"trainable_token_indices": [17, 5, 260]},
        "tokens-by-module": {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [9, 70]}},
        "added": {"vocab_size": 304},
        "added-saved": {"vocab_size": 390, "modules_to_save": TABLES},
        "added-tokens": {"vocab_size": 330, "trainable_token_indices": [329, 5]},
        "added-dora": {"vocab_size": 330, "target_modules": TABLES, "use_dora": True},
        "fewer": {"vocab_size": 270, "target_modules": TABLES},
    },
    "tied": {
        "saved-embedding": {"modules_to_save": ["embed_tokens"]},
        "saved-head": {"modules_to_save": ["lm_head"]},
        "saved-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        "tokens": {"trainable_token_indices": [17, 5]},
        "tokens-and-head": {"trainable_token_indices": [17, 5], "target_modules": ["lm_head"]},
        "tokens-apart": {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [9, 70]}},
        "added-tokens": {"vocab_size": 330, "trainable_token_indices": [329, 5]},
        "added-embedding": {"vocab_size": 330, "target_modules": ["embed_tokens"]},
        "added-saved-head": {"vocab_size": 330, "modules_to_save": ["lm_head"]},
    },
    "gpt2": {
        "dora": {"use_dora": True},
        "biases": {"bias": "all", "target_modules": ["c_attn"]},
        "dora-biases": {"bias": "lora_only", "use_dora": True},
        "saved-transposed": {"modules_to_save": ["attn", "ln_f"], "target_modules": ["c_fc"]},
    },
    "gemma2": {
        "saved-norms": {"modules_to_save": ["norm", "post_feedforward_layernorm"]},
        "added": {"vocab_size": 390, "trainable_token_indices": [389, 5]},
        "dora-embedding": {"use_dora": True, "target_modules": ["embed_tokens"]},
    },
    "phi": {
        "added-head": {"vocab_size": 330, "modules_to_save": ["lm_head"], "bias": "all"},
        "head-tokens": {"trainable_token_indices": {"lm_head": [9, 70]}},
    },
    "mixtral": {"saved-router": {"modules_to_save": ["gate"], "target_modules": QV}},
}


def peft_logits(base, folder, ids, vocab_size):
    """From the saved files, as a user of PEFT would load them."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model_logits(PeftModel.from_pretrained(model, folder).eval(), ids)


class Bench:
    def __init__(self, model, folder):
        family, config = MODELS[model]
        self.settings, self.folder = ADAPTERS[model], folder
        self.base = tiny_checkpoint(folder / "base", family, **config)
        self.llm = LLM(self.base, prefix_cache=False, **EXACT)
        self.base_logits = self.llm.logits(IDS)

    def load(self, name):
        if name not in self.llm.adapters:
            tiny_adapter(self.base, self.folder / name, **self.settings[name])
            self.llm.load_adapter(name, self.folder / name)
        return self.folder / name

    def size(self, name):
        return self.settings.get(name, {}).get("vocab_size", VOCAB)

    def ids(self, name):
        return [*IDS, self.size(name) - 1, 8]

    def close(self):
        self.llm.close()


@pytest.mark.parametrize(("model", "name"), [(m, n) for m in ADAPTERS for n in ADAPTERS[m]])
def test_logits_match_unmerged_peft(bench_for, model, name):
    bench = bench_for(model)
    folder, ids, size = bench.load(name), bench.ids(name), bench.size(name)
    wanted = peft_logits(bench.base, folder, ids, size)
    assert_logits_match(bench.llm.logits(ids, name), wanted)
    if size == VOCAB:  # A and B alone must not be enough to pass
        saved = fetch_adapter(folder)
        factors = {k: v for k, v in saved.tensors.items() if "lora_" in k and v.ndim == 2}
        off = dict.fromkeys(["use_dora", "modules_to_save", "lora_bias", "trainable_token_indices"])
        bench.llm.load_adapter("factors", AdapterTensors({**saved.config, **off}, factors))
        assert_logits_differ(bench.llm.logits(ids, "factors"), wanted)


@pytest.mark.parametrize("weights", ["exact", "int8", "q6"])
def test_every_kind_shares_a_batch_and_keeps_the_bits_of_its_solo_run(bench_for, weights):
    bench, names = bench_for("llama"), [*ADAPTERS["llama"], None]
    adapters = {name: bench.load(name) for name in names[:-1]}
    options = {**EXACT, "weights": weights, "threads": 2, "prefill_chunk": 100, "max_batch": 16}
    sampling = Sampling(max_tokens=4, ignore_eos=True, temperature=3, seed=1, logprobs=2)
    with LLM(bench.base, prefix_cache=False, **options) as llm:
        before = llm.generate([bench.ids(None)], sampling)[0]
        for name, folder in adapters.items():
            llm.load_adapter(name, folder)
            exact = bench.llm.logits(bench.ids(name), name)
            assert mean_kl(exact, llm.logits(bench.ids(name), name)) < 0.05, name
        together = llm.generate([bench.ids(name) for name in names], sampling, names)
        alone = [llm.generate([bench.ids(name)], sampling, name)[0] for name in names[:-1]]
    for got, want in zip(together, [*alone, before], strict=True):
        assert (got.token_ids, got.top_logprobs) == (want.token_ids, want.top_logprobs)


def test_base_rows_can_neither_write_nor_read_added_tokens(bench_for):
    bench = bench_for("llama")
    bench.load("added-saved")
    hot = [Sampling(max_tokens=20, ignore_eos=True, temperature=50, seed=n) for n in range(8)]
    results = bench.llm.generate([IDS] * 8, hot, ["added-saved", None] * 4)
    assert max(max(result.token_ids) for result in results[::2]) >= VOCAB
    assert max(max(result.token_ids) for result in results[1::2]) < VOCAB
    with pytest.raises(RequestError, match="token id 389"):
        bench.llm.logits([389])
    np.testing.assert_array_equal(bench.llm.logits(IDS), bench.base_logits)


def test_only_the_added_rows_of_an_unchanged_table_are_held(bench_for):
    bench = bench_for("tied")
    own = read_adapter(bench.load("added-tokens"), bench.llm.info, live=True).own
    assert sorted(own["embed"].indices) == [5, *range(VOCAB, 330)] and own["head"] is own["embed"]


def test_added_tokens_without_weights_are_refused(bench_for, tmp_path):
    bench = bench_for("llama")
    model = random_peft_model(bench.base, vocab_size=304, trainable_token_indices=[301])
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(AdapterError, match="embed_tokens lacks weights"):
        bench.llm.load_adapter("short", tmp_path)


def test_the_prefix_cache_tells_adapters_with_equal_factors_apart(bench_for):
    bench = bench_for("llama")
    saved = fetch_adapter(bench.load("dora"))
    longer = {k: v * 2 if "magnitude" in k else v for k, v in saved.tensors.items()}
    sources = saved, AdapterTensors(saved.config, longer)
    assert len({read_adapter(each, bench.llm.info, live=True).digest for each in sources}) == 2


@pytest.mark.parametrize(("model", "labels"), [("gemma2", 3), ("phi", 2), ("llama", 333)])
def test_a_classifier_has_its_own_number_of_labels(bench_for, tmp_path, model, labels):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification as Classifier

    bench = bench_for(model)
    base = Classifier.from_pretrained(bench.base, num_labels=labels, attn_implementation="eager")
    base.score.weight.data.normal_(0, 3, generator=torch.Generator().manual_seed(0))
    config = LoraConfig(task_type="SEQ_CLS", target_modules=QV, init_lora_weights=False)
    peft = get_peft_model(base, config).eval()
    peft.save_pretrained(tmp_path)
    with torch.no_grad():
        wanted = peft(input_ids=torch.tensor([IDS])).logits.numpy()
    with LLM(bench.base, **{**EXACT, "prefill_chunk": 32}) as llm:
        adapter = read_adapter(tmp_path, llm.info, live=True)
        number = llm.runner.load_adapter(adapter)
        rows = llm.runner.step([Chunk(IDS, 0, [0], number), Chunk(IDS, 0, [1])]).logits
    assert adapter.labels == labels
    np.testing.assert_allclose(rows[:1, :labels], wanted, atol=1e-3 * np.abs(wanted).max())
    np.testing.assert_array_equal(rows[1, :VOCAB], bench.base_logits[-1])


def test_tables_that_were_rounded_for_training_on_a_4_bit_base(bench_for, tmp_path):
    """Such a run loads the model in 16 bits, and PEFT saves its copy of a targeted table."""
    bench = bench_for("llama")
    folder = tiny_adapter(bench.base, tmp_path, target_modules=[*QV, *TABLES])
    tensors = load_file(file := folder / "adapter_model.safetensors")
    save_file(
        {k: v.astype("float16") if "base_layer" in k else v for k, v in tensors.items()}, file
    )
    config = json.loads((folder / "adapter_config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    bench.llm.load_adapter("qlora", folder)
    assert_logits_match(bench.llm.logits(IDS, "qlora"), reference_logits(bench.base, IDS, folder))


@pytest.mark.parametrize("prefix", ["_orig_mod.base_model.model.", "base_model.model._orig_mod."])
def test_a_trainers_bookkeeping_is_passed_over_with_a_notice(bench_for, tmp_path, capsys, prefix):
    bench = bench_for("llama")
    folder = shutil.copytree(bench.load("dora"), tmp_path / "copy")
    tensors = load_file(file := folder / "adapter_model.safetensors")
    save_file({k.replace("base_model.model.", prefix): v for k, v in tensors.items()}, file)
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {"unsloth_training_method": "qlora", "run_id": 7}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    bench.llm.load_adapter("compiled", folder)
    said = capsys.readouterr().err
    assert "unsloth_training_method, run_id" in said and "_orig_mod." in said
    np.testing.assert_array_equal(bench.llm.logits(IDS, "compiled"), bench.llm.logits(IDS, "dora"))


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("dora", "DoRA"),
        ("saved-norms", "modules_to_save"),
        ("tokens", "trainable_token_indices"),
        ("added", "added vocabulary"),
        ("lora-bias", "lora_bias"),
    ],
)
def test_a_target_that_bakes_adapters_refuses_each_kind_by_name(bench_for, name, named):
    bench = bench_for("llama")
    with pytest.raises(AdapterError, match=f"{named}.*live on the cpu target"):
        LLM(bench.base, target="onnxruntime", adapters={name: bench.load(name)})
