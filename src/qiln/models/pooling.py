"""Decides whether a model generates, embeds or classifies, and gives it the head for that.

`checkpoint.sentence` puts a sentence-transformers folder's settings into the config, under
"sentence_transformers". The settings "pooling", "labels" and "pooling_by_adapter" are Qiln's own,
for config_overrides. With the last, the graph gives every token's row, and each request pools them.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, cast

from qiln.errors import CheckpointError, UnsupportedError
from qiln.info import PoolingInfo, PoolKind
from qiln.models.config import Config
from qiln.models.names import WeightNames
from qiln.models.parts import Described
from qiln.models.spec import (
    Activation,
    DenseSpec,
    HeadSpec,
    LogitScore,
    ModelSpec,
    NormSpec,
    PoolingSpec,
)

MAX_LABELS = 2**20
_KINDS: dict[str, PoolKind] = {
    "cls": "first",
    "mean": "mean",
    "max": "max",
    "lasttoken": "last",
    "none": "none",
}
_PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")
_ACTIVATIONS: dict[str, Activation | Literal["tanh"] | None] = {
    "torch.nn.modules.linear.Identity": None,
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.SiLU": "silu",
}


def classifies(config: Config) -> bool:
    scores = "logit_score" in config.mapping("sentence_transformers")
    return scores or _is_saved_classifier(config) or config.get("labels") is not None


def tags(config: Config) -> bool:
    classes = config.sequence("architectures") or ()
    is_saved = any(str(name).endswith("ForTokenClassification") for name in classes)
    return is_saved and not embeds(config)


def embeds(config: Config) -> bool:
    folder = config.mapping("sentence_transformers")
    return "pooling" in folder or config.get("pooling") is not None


def with_task(config: Config, described: Described) -> Described:
    """Leaves a model that generates text as it is."""
    spec, names = described
    looks_ahead = any(layer.attention and not layer.attention.causal for layer in spec.layers)
    folder = config.section("sentence_transformers")
    if tags(config) and spec.pooling is not None:
        names, spec = replace(names, head="classifier"), _tagger(config, folder, spec)
    elif "logit_score" in config.mapping("sentence_transformers"):
        spec, names = _logit_scorer(folder, spec, names)
    elif config.get("labels") is not None or (classifies(config) and not embeds(config)):
        config.require("pooling")
        if spec.pooling is None:
            names = replace(names, head="score", other_heads=(names.head, "lm_head"))
        spec = _classifier(config, folder, spec)
    elif looks_ahead or embeds(config):
        heads = names.other_heads or (names.head, "lm_head", "score")
        spec, names = _embedder(config, folder, spec), replace(names, other_heads=heads)
        spec, names = _with_scores(folder, spec, names)
    else:
        return described
    # Adapters, like checkpoints, may come from the model with its head or from the bare one.
    renames = (*names.modules.renames, (f".{names.root}.", "."))
    return spec, replace(names, modules=replace(names.modules, renames=renames))


def _is_saved_classifier(config: Config) -> bool:
    classes = config.sequence("architectures") or ()
    return any(str(name).endswith("ForSequenceClassification") for name in classes)


def _classifier(config: Config, folder: Config, spec: ModelSpec) -> ModelSpec:
    if "pooling" in config.mapping("sentence_transformers"):  # its prompts are an embedder's
        folder = Config({})
    pooling = spec.pooling or PoolingSpec("last")
    padding = config.get("pad_token_id") if pooling.kind == "last" else None
    folder.set_defaults(token_type_ids=True)
    info = replace(
        text_settings(folder, pooling.kind),
        problem_type=_problem_type(config),
        labels=_labels(config),
        pad_id=padding if type(padding) is int else None,
        token_types=spec.embedding.token_types > 1 and folder.flag("token_type_ids"),
    )
    return replace(
        spec,
        pooling=replace(pooling, info=info, from_adapters=not _is_saved_classifier(config)),
        head=HeadSpec(tied=False, bias=spec.pooling is not None),
        trained_context=_longest(folder, spec),
    )


def _logit_scorer(folder: Config, spec: ModelSpec, names: WeightNames) -> Described:
    """A language model that answers yes or no is a classifier with one label."""
    given, last = folder.section("logit_score"), spec.vocab_size - 1
    keys = ["true_token_id", *["false_token_id"] * (given.get("false_token_id") is not None)]
    tokens = tuple(given.size(key, least=0, most=last) for key in keys)
    score, head = LogitScore(tokens, names.head, spec.head), spec.head
    if spec.pooling is not None:
        folder.refuse("logit_score", "an encoder has no next token")
    steps = (DenseSpec(score.capped, len(tokens), head.bias, "tanh"),) if head.soft_cap else ()
    info = replace(text_settings(folder, "last"), labels=("LABEL_0",))
    spec = replace(
        spec,
        pooling=PoolingSpec("last", steps, info, logit_score=score),
        head=HeadSpec(tied=False, bias=head.bias and not steps),
        trained_context=_longest(folder, spec),
    )
    return spec, replace(names, head="score", other_heads=(names.head, "lm_head"))


def _with_scores(folder: Config, spec: ModelSpec, names: WeightNames) -> Described:
    """A cross-encoder may be saved as an embedder, whose last dense layer gives the scores."""
    if norm := folder.get("norm"):
        names = replace(names, dense_norm=f"{norm}.norm")
    if not folder.flag("scores") or spec.pooling is None:
        return spec, names
    *steps, last = spec.pooling.steps or ["normalize"]
    if not isinstance(last, DenseSpec) or last.activation or last.residual or last.norm:
        folder.refuse("scores", "the last module must be a Dense with no activation or residual")
    folder.set_defaults(token_type_ids=True)
    info = replace(
        text_settings(folder, spec.pooling.kind),
        labels=tuple(f"LABEL_{number}" for number in range(min(last.width, MAX_LABELS))),
        token_types=spec.embedding.token_types > 1 and folder.flag("token_type_ids"),
    )
    pooling = PoolingSpec(spec.pooling.kind, cast(Any, tuple(steps)), info)
    head = HeadSpec(tied=False, bias=last.bias)
    return replace(spec, pooling=pooling, head=head), replace(names, head=last.module)


def _tagger(config: Config, folder: Config, spec: ModelSpec) -> ModelSpec:
    assert spec.pooling is not None
    info = replace(text_settings(folder, "none"), labels=_labels(config))
    return replace(
        spec,
        pooling=PoolingSpec("none", spec.pooling.steps * spec.pooling.steps_tag, info),
        head=HeadSpec(tied=False, bias=True),
        trained_context=_longest(folder, spec),
    )


def _problem_type(config: Config) -> str:
    config.require("problem_type", *_PROBLEM_TYPES)
    return str(config.get("problem_type") or "")


def _labels(config: Config) -> tuple[str, ...]:
    if config.get("labels") is not None:
        given = config.sequence("labels")
        if not given or not all(isinstance(name, str) for name in given):
            config.reject("labels", "a list of names")
        return tuple(given)
    named = config.mapping("id2label")
    if not named:
        config.set_defaults(num_labels=2)
        return tuple(f"LABEL_{n}" for n in range(config.size("num_labels", most=MAX_LABELS)))
    by_number = {str(key): str(name) for key, name in named.items()}
    if by_number.keys() != set(map(str, range(len(named)))):
        config.reject("id2label", "an object with the keys 0, 1, 2, ...")
    return tuple(by_number[str(number)] for number in range(len(named)))


def _embedder(config: Config, folder: Config, spec: ModelSpec) -> ModelSpec:
    pooling = folder_pooling(folder, config)
    carries_state = any(
        layer.recurrent or (layer.attention and layer.attention.kv_from is not None)
        for layer in spec.layers
    )
    if carries_state and pooling.kind != "last":
        raise UnsupportedError(
            "a model with recurrent layers or shared KV can be pooled only by its last token; "
            "use config_overrides={'pooling': 'lasttoken'} if it was trained that way"
        )
    if config.flag("pooling_by_adapter"):
        if pooling.info.dense:
            config.refuse("pooling_by_adapter", "this model has dense layers after its pooling")
        pooling = PoolingSpec("none", (), pooling.info)
    if spec.embedding.token_types > 1 and folder.flag("token_type_ids"):
        pooling = replace(pooling, info=replace(pooling.info, token_types=True))
    return replace(spec, pooling=pooling, trained_context=_longest(folder, spec))


def folder_pooling(folder: Config, overriding: Config) -> PoolingSpec:
    chosen = overriding.get("pooling") is not None
    if folder.get("unlisted") and not chosen:
        raise CheckpointError(
            f"the folder has {folder.get('unlisted')}, but lacks modules.json, which says how to "
            "pool and normalise; copy or download it again"
        )
    # As in sentence-transformers, a model that does not say is pooled by the mean.
    folder.set_defaults(pooling="mean")
    kind = (overriding if chosen else folder).choice("pooling", _KINDS)
    steps = tuple(map(_step, folder.sequence("steps") or ()))
    normalized = steps[-1:] == ("normalize",)
    info = replace(
        text_settings(folder, kind),
        normalized=normalized,
        dimensions=folder.optional_size("truncate_dim"),
        dense=tuple(map(_in_words, steps[: len(steps) - normalized])),
    )
    return PoolingSpec(kind, steps, info)


def _in_words(step: DenseSpec | Literal["normalize"]) -> str:
    if step == "normalize":
        return step
    parts = step.module, step.width, step.bias and "bias", step.activation, step.residual
    return " ".join(str(part) for part in (*parts, step.norm and "norm") if part)


def _step(given: object) -> DenseSpec | Literal["normalize"]:
    if given == "normalize":
        return "normalize"
    dense = Config({"dense": given}).section("dense")
    dense.set_defaults(bias=True, activation_function="torch.nn.modules.activation.Tanh")
    return DenseSpec(
        f"{dense.get('path')}.linear",
        dense.size("out_features"),
        dense.flag("bias"),
        dense.choice("activation_function", _ACTIVATIONS),
        norm=NormSpec("layer", 1e-5, bias=True) if dense.flag("norm") else None,
        residual=f"{dense.get('path')}.residual" if dense.flag("use_residual") else None,
    )


def text_settings(folder: Config, kind: PoolKind) -> PoolingInfo:
    prompts: Mapping[str, object] = folder.mapping("prompts")
    if not all(isinstance(text, str | None) for text in prompts.values()):
        folder.reject("prompts", "an object of texts")
    default = folder.get("default_prompt_name")
    if default is not None and default not in list(prompts):
        folder.reject("default_prompt_name", "the name of one of the prompts")
    folder.set_defaults(include_prompt=True)
    variables = dict(folder.mapping("template_settings"))
    return PoolingInfo(
        kind,
        prompts=tuple((name, str(text or "")) for name, text in prompts.items()),
        default_prompt=default,
        skips_prompt=not folder.flag("include_prompt"),
        lower_case=folder.flag("do_lower_case"),
        cuts_start=folder.get("truncation_side") == "left",
        message_form=str(folder.get("message_form") or ""),
        template_settings=json.dumps(variables) if variables else "",
    )


def _longest(folder: Config, spec: ModelSpec) -> int:
    tokenizers = folder.optional_size("model_max_length") or spec.trained_context
    stated = folder.optional_size("max_seq_length") or min(tokenizers, spec.trained_context)
    return min(stated, spec.max_context or stated)
