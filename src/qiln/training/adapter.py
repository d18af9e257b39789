"""Trains a LoRA adapter on a decoder's replies."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qiln.adapters.reader import AdapterTensors, read_adapter
from qiln.engine.requests.intake import Intake, Sight
from qiln.errors import AdapterError, OptionError, RequestError, UnsupportedError
from qiln.inputs import whole_number
from qiln.pipeline.recipe import Recipe
from qiln.progress import notice, warn
from qiln.store.digests import digest_of
from qiln.store.disk import writing_to
from qiln.tokenizer.stop_tokens import stop_ids
from qiln.training.examples import Conversation, Example
from qiln.training.folder import TrainingFolder
from qiln.training.turns import Tokens, TurnReader

LEAST_EXAMPLES = 10
_MOST_HELD_OUT = 100  # examples; a tenth, if that is fewer
_USUAL_CONTEXT = 4096
_TOKENS_AT_ONCE = 2048  # a batch of longer rows is run in parts, since each token has its logits


@dataclass(frozen=True)
class AdapterOptions:
    """Each has the name of its flag."""

    epochs: float = 3
    learning_rate: float = 3e-4
    batch_size: int = 8
    rank: int = 16
    target_modules: Sequence[str] | None = None  # None: every projection
    seed: int = 0
    system: str | None = None
    raw: bool = False
    chat_template: str | None = None
    ctx_len: int | None = None
    torch_device: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "learning_rate"):
            if not 0 < getattr(self, name) < math.inf:
                raise OptionError(f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("batch_size", "rank", "ctx_len", "threads"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), OptionError, 1)


@dataclass(frozen=True)
class Trained:
    examples: int
    held_out: int
    steps: int
    loss_before: float  # on the held-out replies, for each token
    loss_after: float


def train_adapter(
    examples: Sequence[Example | Conversation],
    name: str,
    recipe: Recipe,
    folder: TrainingFolder,
    options: AdapterOptions,
    chat: Mapping[str, Any],
) -> Trained:
    """`chat` has fields of `Chat`, as they will be in serving."""
    from qiln.training import lora  # first, so that a missing library costs no download
    from qiln.training.resuming import Resuming

    intake = _intake(recipe, options)
    read = TurnReader(intake, options.system, options.raw, chat).read_all(examples)
    seen, unseen = _split(read, options.seed)
    rows, held_out = ([asdict(t) for each in part for t in each] for part in (seen, unseen))
    device = lora.choose_device(options.torch_device)
    half = lora.in_bfloat16(device)
    lora.prepare(options.seed, options.threads)
    model = lora.with_lora(
        lora.load_base(recipe, name, half),
        recipe.hub.revision,
        task_type="CAUSAL_LM",
        r=options.rank,
        lora_alpha=2 * options.rank,
        target_modules=list(options.target_modules or ()) or "all-linear",
    )
    _require_servable(lora.as_tensors(model), recipe)
    deciding = {**asdict(options), "torch_device": None, "threads": None}
    checkpoints = folder.checkpoints(digest_of([recipe.source_key(), deciding, rows]))
    resuming = Resuming(checkpoints)
    arguments = _arguments(options, rows) | {"output_dir": str(checkpoints)}
    with writing_to(folder.path):
        trainer = lora.make_trainer(
            model, device, half, arguments, train_dataset=rows, callbacks=[resuming]
        )
        before = lora.mean_loss(trainer, held_out)  # a new adapter changes nothing yet
        notice(f"training on {len(seen)} examples, on {device}; held-out loss is {before:.3f}")
        if resuming.step:
            notice(f"carrying on after step {resuming.step}")
        lora.run(trainer, resuming.latest)
    after = lora.mean_loss(trainer, held_out)
    if not after < before:
        warn("the held-out loss has not fallen; try fewer --epochs or a lower --learning-rate")

    def save(staging: Path) -> None:
        lora.save_adapter(model, staging)
        if options.chat_template is not None:  # serving then takes it from the adapter
            intake.tokenizer_for("a chat template").save(staging)

    folder.publish(save)
    return Trained(len(seen), len(unseen), trainer.state.global_step, before, after)


def _intake(recipe: Recipe, options: AdapterOptions) -> Intake:
    info, tokenizer = recipe.model.info, recipe.checkpoint.tokenizer
    if tokenizer is None or recipe.checkpoint.config.get("is_encoder_decoder"):
        raise UnsupportedError(
            f"adapters are trained on decoders with a tokenizer, not {info.name}"
        )
    stops = info.stop_ids
    if options.chat_template is not None:
        tokenizer = tokenizer.with_template(options.chat_template)
        stops = stop_ids(stops, tokenizer, info.vocab_size)
    ctx_len = options.ctx_len or min(_USUAL_CONTEXT, info.trained_context)
    info.check_context(ctx_len)
    return Intake(tokenizer, ctx_len, info.vocab_size, stops, Sight(info.pictures))


def _split(read: list[list[Tokens]], seed: int) -> tuple[list[list[Tokens]], list[list[Tokens]]]:
    """Copies of an example stay on one side."""
    keys = [tuple(each[-1].input_ids) for each in read]
    distinct = list(dict.fromkeys(keys))
    if len(distinct) < LEAST_EXAMPLES:
        raise RequestError(
            f"too few rows: {len(read)} can be used, of which {len(distinct)} differ, and an "
            f"adapter needs {LEAST_EXAMPLES}"
        )
    unseen = set(random.Random(seed).sample(distinct, min(len(distinct) // 10, _MOST_HELD_OUT)))
    pairs = list(zip(keys, read, strict=True))
    return [x for key, x in pairs if key not in unseen], [x for key, x in pairs if key in unseen]


def _arguments(options: AdapterOptions, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    size, longest = options.batch_size, max(len(row["input_ids"]) for row in rows)
    fitting = range(1, min(size, _TOKENS_AT_ONCE // longest) + 1)
    part = max((n for n in fitting if size % n == 0), default=1)
    steps = math.ceil(options.epochs * math.ceil(len(rows) / size))
    return {
        "max_steps": steps,
        "learning_rate": options.learning_rate,
        "warmup_steps": steps // 20,
        "per_device_train_batch_size": part,
        "per_device_eval_batch_size": part,
        "gradient_accumulation_steps": size // part,
        "seed": options.seed,
        "save_only_model": True,
    }


def _require_servable(adapter: AdapterTensors, recipe: Recipe) -> None:
    """Now, and not after hours of training."""
    try:
        read_adapter(adapter, recipe.model.info, live=True)
    except AdapterError as error:
        reason = str(error).partition(": ")[2]
        raise OptionError(
            f"Qiln could not serve this adapter ({reason}); give --target-modules"
        ) from None
