"""Adapters that classify (PEFT's SEQ_CLS): the base that they need, and their labels' names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qiln.adapters.reader import fetch_adapter
from qiln.checkpoint.files import read_json
from qiln.checkpoint.hub import Hub
from qiln.errors import AdapterError
from qiln.info import ModelInfo, PoolingInfo
from qiln.lora import Adapter

# The override that gives a bare encoder its family's classifier, for adapters to fill.
AS_CLASSIFIER = {"labels": ["LABEL_0", "LABEL_1"]}


def needs_classifier(info: ModelInfo, adapters: Mapping[str, Any], hub: Hub) -> bool:
    """Whether an embedder has been given only adapters that classify."""
    if info.generates or info.pooling.labels:
        return False
    hub = replace(hub, revision=None)  # the revision is the base model's
    configs = (fetch_adapter(source, hub=hub).config for source in adapters.values())
    return all(config.get("task_type") == "SEQ_CLS" for config in configs)


def refuse_classifier_on_embedder(source: Any, info: ModelInfo, hub: Hub) -> None:
    if needs_classifier(info, {"": source}, hub):
        raise AdapterError(
            f"the adapter classifies (SEQ_CLS), but {info.name} was loaded to embed; load it with "
            f"only such adapters, or with config_overrides={AS_CLASSIFIER} to name the labels"
        )


def with_labels(own: PoolingInfo | None, adapter: Adapter, info: ModelInfo) -> PoolingInfo | None:
    """PEFT saves neither `id2label` nor `problem_type`, but a config.json beside it may."""
    if lacking := [name for name in info.pooling.untrained if name not in adapter.own]:
        module = next(site.module for site in info.sites if site.name == lacking[0])
        raise AdapterError(
            f"neither {info.name} nor the adapter has weights for {module}; "
            "train with that module in modules_to_save"
        )
    if adapter.labels is None:
        return own
    config = read_json(adapter.folder / "config.json", optional=True) if adapter.folder else {}
    # The model's own kind of problem goes with its own labels.
    same = len(info.pooling.labels) == adapter.labels
    problem = config.get("problem_type") or (info.pooling.problem_type if same else "")
    labels = _label_names(config, adapter, adapter.labels, info)
    return replace(own or info.pooling, labels=labels, problem_type=str(problem))


def _label_names(
    config: Mapping[str, Any], adapter: Adapter, count: int, info: ModelInfo
) -> tuple[str, ...]:
    numbers = [str(number) for number in range(count)]
    if (named := config.get("id2label")) is not None:
        if not isinstance(named, dict) or named.keys() != set(numbers):
            raise AdapterError(
                f"id2label in {adapter.folder}/config.json must name the adapter's "
                f"{count} labels, from 0; mend it or remove it"
            )
        return tuple(str(named[number]) for number in numbers)
    if len(info.pooling.labels) == count:  # as when PEFT loads it onto this base
        return info.pooling.labels
    return tuple(f"LABEL_{number}" for number in numbers)
