"""For each family that sees, how to make a tiny checkpoint and how transformers feeds it.

A module here with a `KITS` mapping, by `model_type`, enrols its families in the parity tests.
"""

import copy
import json
import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import numpy as np

from tests.support.checkpoints import VOCAB, randomised, save_tiny_tokenizer, tiny_config
from tests.support.oracle import reference_model


@dataclass(frozen=True)
class Kit:
    text_family: str
    tokens: tuple  # the special ones for pictures; their ids count up from VOCAB
    in_template: str  # what the chat template writes for a picture
    config: dict  # of the whole model, with its vision_config
    processor: dict  # preprocessor_config.json
    inputs: Callable  # (folder, tokenizer, text, pictures), to the oracle's keyword arguments
    text: dict = field(default_factory=dict)  # changes to the text model's settings
    adjust: Callable = lambda model: None  # for weights whose usual draw would hide a fault
    oracle: Callable = nullcontext  # gives the context in which transformers runs the model


def every_kit():
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return {name: kit for module in modules for name, kit in module.KITS.items()}


def seeing_checkpoint(folder, family, kit=None):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText
    from transformers.utils import logging

    logging.disable_progress_bar()
    folder, kit = Path(folder), kit or every_kit()[family]
    sizes = {"vocab_size": VOCAB + len(kit.tokens), "max_position_embeddings": 1024}
    text = tiny_config(kit.text_family, **sizes | kit.text)
    settings = {"tie_word_embeddings": text.tie_word_embeddings, **copy.deepcopy(kit.config)}
    config = AutoConfig.for_model(family, text_config=text, **settings)
    torch.manual_seed(0)  # CLIP's class embedding keeps its first values
    model = randomised(AutoModelForImageTextToText.from_config(config))
    kit.adjust(model)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(kit.processor))
    return save_seeing_tokenizer(folder, kit)


def save_seeing_tokenizer(folder, kit):
    from tokenizers import Tokenizer

    save_tiny_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(kit.tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("PICTURE", kit.in_template))
    return folder


_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'PICTURE' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def picture(width, height, seed=0):
    """Smooth patches of colour, so that resizing matters and no two places look alike."""
    from PIL import Image

    coarse = np.random.default_rng([seed, width, height]).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def asking(*parts):
    """A user's message of texts and pictures."""
    content = [
        {"type": "text", "text": each} if type(each) is str else {"type": "image", "image": each}
        for each in parts
    ]
    return [{"role": "user", "content": content}]


def _kit_of(folder):
    return every_kit()[json.loads((folder / "config.json").read_text())["model_type"]]


def reference_inputs(folder, messages, kit=None):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    lists = (each["content"] for each in messages if type(each["content"]) is list)
    pictures = [part["image"] for parts in lists for part in parts if part["type"] == "image"]
    return dict((kit or _kit_of(folder)).inputs(folder, tokenizer, text, pictures))


def reference_chat_logits(folder, messages, adapter=None, kit=None):
    import torch

    inputs = reference_inputs(folder, messages, kit)
    with torch.no_grad(), (kit or _kit_of(folder)).oracle():
        return reference_model(folder, adapter)(**inputs, use_cache=False).logits[0].numpy()


def reference_reply(folder, messages, count, banned):
    """Greedy tokens, by transformers' own loop, which knows the positions after a picture."""
    inputs = reference_inputs(folder, messages)
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    settings["suppress_tokens"] = [banned]
    with _kit_of(folder).oracle():
        return reference_model(folder).generate(**inputs, **settings)[0, -count:].tolist()
