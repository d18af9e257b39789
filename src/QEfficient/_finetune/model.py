"""The model and the tokenizer that `finetune` works on."""

import os
from collections.abc import Mapping
from typing import Any

from QEfficient._finetune.settings import LORA, Settings
from qiln.adapters.reader import fetch_adapter
from qiln.checkpoint.hub import Hub, open_repository
from qiln.checkpoint.layout import tokenizer_files
from qiln.errors import OptionError
from qiln.pipeline.recipe import Recipe
from qiln.progress import notice
from qiln.training import lora


def load_tokenizer(settings: Settings, recipe: Recipe) -> Any:
    import transformers

    folder = recipe.folder
    if settings.tokenizer_name:
        repository = open_repository(settings.tokenizer_name, Hub())
        repository.fetch(tokenizer_files(repository.files))
        folder = repository.folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_model(
    settings: Settings, recipe: Recipe, chosen: Mapping[str, Any], half: bool, **config: Any
) -> Any:
    """`chosen` has the caller's LoRA settings, and `config` a classifier's."""
    import peft

    kind = "SequenceClassification" if settings.classifies else "CausalLM"
    # Weights that are themselves trained need more than 16 bits.
    model = lora.load_base(recipe, settings.model_name, half and settings.use_peft, kind, **config)
    if settings.gradient_checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if settings.classifies:
        model.base_model.requires_grad_(False)
    if not settings.use_peft:
        return model
    if settings.from_peft_checkpoint:
        saved = fetch_adapter(settings.from_peft_checkpoint)  # which refuses a pickle
        assert saved.folder is not None
        return peft.PeftModel.from_pretrained(model, os.fspath(saved.folder), is_trainable=True)
    usual: dict[str, Any] = {**LORA, "task_type": "SEQ_CLS" if settings.classifies else "CAUSAL_LM"}
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    if "target_modules" not in chosen and "q_proj" not in names:
        notice("the model has no q_proj, so PEFT chooses the target_modules")
        usual["target_modules"] = None
    if chosen.get("inference_mode"):
        raise OptionError("with inference_mode nothing would be trained; leave it out")
    return lora.with_lora(model, **{**usual, **chosen})
