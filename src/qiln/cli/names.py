"""What a user means: by a model's URL or short name, or by a flag that Qiln spells otherwise."""

import os
from argparse import Namespace
from collections.abc import Collection

from qiln.wording import suggestion

# What Ollama, llama.cpp and vLLM call them.
_OTHER_WORDS = {
    "list": ("ls", "models", "tags"),
    "rm": ("remove", "delete", "del"),
    "pull": ("download", "get", "fetch", "add", "install"),
    "inspect": ("show", "info"),
    "serve": ("server", "start"),
    "ps": ("status",),
    "run": ("generate",),
    "--ctx-len": ("num-ctx", "ctx-size", "context", "context-length", "max-model-len", "c"),
    "--max-tokens": ("num-predict", "n-predict", "max-new-tokens", "n"),
    "--weights": ("quantization", "quantize", "quant", "dtype"),
    "--max-batch": ("parallel", "max-num-seqs", "batch-size"),
    "--adapter": ("lora", "lora-modules"),
    "--threads": ("num-thread", "t"),
    "--allow-origin": ("cors", "origins"),
    "--repetition-penalty": ("repeat-penalty",),
    "--port": ("p",),
}


def word_hint(word: str, known: Collection[str]) -> str:
    """For a command or a flag. The dashes would make any two flags look alike."""
    bare = word.lstrip("-").replace("_", "-").lower()
    if word.startswith("-") and bare in ("m", "model"):
        return "; give the model as the first argument, with no flag"
    by_bare = {each.lstrip("-"): each for each in known}
    meant = [each for each in known if bare in _OTHER_WORDS.get(each, ())]
    longer = [each for each in by_bare if len(bare) > 2 and each.startswith(bare)]
    if not meant and (hint := suggestion(bare, longer, 0) or suggestion(bare, by_bare, 0.74)):
        meant = [by_bare[hint.split()[-1].removesuffix("?")]]
    return f"; did you mean {meant[0]}?" if meant else ""


def spell_out_model(args: Namespace) -> None:
    """Rewrites a hub URL, or the short name of a model on this machine. Others cost no import."""
    name = args.model
    if os.path.exists(name) or _is_downloaded(name, args):
        return
    from qiln.pipeline.library import from_url, stored_as
    from qiln.progress import notice

    args.model, revision = from_url(name)
    chosen = {"revision": revision}
    if args.model == name and (model := stored_as(name)):
        package = model.package if model.is_local and not model.files else None
        args.model = str(package.folder) if package else model.record.source
        chosen = {"revision": model.record.revision, "cache_dir": model.record.cache_dir}
        if stand_in := model.stand_in:
            args.model, chosen = stand_in, {}
        if args.model != name:
            notice(f"{name} is {model.record.source}")
    for option, value in chosen.items():
        if value and getattr(args, option, None) is None:
            setattr(args, option, value)


def model_hint(name: str) -> str:
    from qiln.pipeline.library import name_hint, stored_models

    known = [model.name for model in stored_models()]
    return "" if name in known or os.path.exists(name) else name_hint(name, known)


def _is_downloaded(name: str, args: Namespace) -> bool:
    from qiln.checkpoint.hub import Hub, is_downloaded

    return is_downloaded(name, Hub(cache_dir=getattr(args, "cache_dir", None)))
