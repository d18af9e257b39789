"""Whatever decides a run's results besides its prompts, so that an output file never mixes two."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from qiln.adapters.reader import adapter_content_key
from qiln.batch.output import OutputFile
from qiln.checkpoint.hub import Hub
from qiln.cli.flags import HUB_NAMES, checkpoint_arguments, given
from qiln.errors import OptionError
from qiln.pipeline import content_key, stage_of
from qiln.progress import notice
from qiln.store.cache import Cache
from qiln.store.digests import digest_of, file_digest
from qiln.targets.cpu import DEFAULT_WEIGHTS

# Without ctx_len, so that a prompt that was too long can be tried again in a larger context.
_DECIDES_RESULTS = ("target", "weights", "kv", "system")
_TEXT_OR_FILE = ("chat_template", "calibration")
FIRST_DEFAULT_WEIGHTS = "mxfp6"  # the first release left its default out of its digests


def settings_key(args: Namespace) -> str:
    """By content. It downloads no model: that may run elsewhere."""
    flags = _flags(args)
    if _takes_default_weights(args):
        flags["default weights"] = DEFAULT_WEIGHTS
    return _key(args, flags, with_text=True)


def open_output(args: Namespace) -> OutputFile:
    """Call `follow_output` once its records have been checked."""
    flags = _flags(args)
    older = [_key(args, flags, with_text=False)]
    if flags.get("weights") == FIRST_DEFAULT_WEIGHTS and args.target in (None, "cpu"):
        del flags["weights"]
        older.append(_key(args, flags, with_text=False))
    return OutputFile(args.output, settings_key(args), older)


def follow_output(args: Namespace, output: OutputFile) -> None:
    """Makes a file that the first release began go on in the format that it began in."""
    if not output.is_older:
        return
    if _key(args, {}, with_text=True) != _key(args, {}, with_text=False):
        notice("its earlier results did not use the adapters' own tokenizers; the new ones do")
    if _takes_default_weights(args) and DEFAULT_WEIGHTS != FIRST_DEFAULT_WEIGHTS:
        if args.recommended_sampling:  # the model has been loaded already
            raise OptionError(f"{args.output} needs --weights {FIRST_DEFAULT_WEIGHTS}")
        args.weights = FIRST_DEFAULT_WEIGHTS
        notice(f"it was begun when the default weights were {args.weights}, so those are used")


def _takes_default_weights(args: Namespace) -> bool:
    on_cpu = args.target in (None, "cpu")
    return on_cpu and args.weights is None and stage_of(args.model) != "package"


def _flags(args: Namespace) -> dict[str, Any]:
    flags = given(args, *_DECIDES_RESULTS)
    for name, value in given(args, *_TEXT_OR_FILE).items():
        is_file = os.path.isfile(value)
        flags[name] = file_digest(Path(value), Cache().digests) if is_file else value
    return flags


def _key(args: Namespace, flags: dict[str, Any], with_text: bool) -> str:
    sources = checkpoint_arguments(args)
    model = content_key(args.model, Hub(**given(args, *HUB_NAMES)))
    hub = Hub(args.token, None, args.cache_dir, args.offline)  # the revision is the model's
    adapters = {
        name: adapter_content_key(source, hub, with_text)
        for name, source in sources.get("adapters", {}).items()
    }
    return digest_of([model, adapters, sources.get("config_overrides"), flags])
