"""What the model classes share: a config, an export, and a package to run."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from QEfficient._compile import compile_onnx
from QEfficient._errors import UsageError, optional_library
from QEfficient._target import CompileSettings, PathLike
from QEfficient.transformers.models._origin import Origin
from QEfficient.utils._utils import find_hf_tokenizer
from qiln import pipeline
from qiln.checkpoint.layout import FEATURE_EXTRACTOR, IMAGE_PROCESSOR
from qiln.pipeline.recipe import Recipe
from qiln.store.cache import cache_key
from qiln.store.disk import write_atomically, writing_to

if TYPE_CHECKING:
    from QEfficient.generation.cloud_infer import QAICInferenceSession

_NOT_IN_CONFIG_JSON = (FEATURE_EXTRACTOR, IMAGE_PROCESSOR, "pictures", "sentence_transformers")


@dataclass(frozen=True)
class ModelView:
    """What scripts read of `.model`. It holds no weights."""

    config: Any

    def prepare_inputs_for_generation(
        self, inputs: Any, prefill_seq_len: int | None = None, batch_size: int | None = None
    ) -> Any:
        """Upstream adds positions here. `generate` works them out, so the inputs are ready."""
        return inputs


class Wrapper:
    continuous_batching = False

    def __init__(self, origin: Origin, settings: Mapping[str, Any]) -> None:
        """`settings` are the class's own overrides, which follow the caller's."""
        self._origin, self._overrides = origin, {**origin.overrides, **settings}
        self._adapters: dict[str, Any] = {}  # those that go into the graph, in order
        with origin.reading():
            recipe = self._recipe()
            self._info = recipe.model.info
            self._config = _without_additions(recipe.checkpoint.config)

    @cached_property
    def config(self) -> Any:
        """The transformers config."""
        if hasattr(self._origin.model, "config"):
            return self._origin.model.config
        # transformers saves an infinity as {"__float__": "Infinity"}, and reads it only from files.
        settings = json.loads(
            json.dumps(self._config),
            object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x,
        )
        return optional_library("transformers").AutoConfig.for_model(**settings)

    @property
    def model_name(self) -> str:
        return self._origin.model_name(self._config)

    @property
    def get_model_config(self) -> dict[str, Any]:
        return dict(self._config)

    def _recipe(self, **settings: Any) -> Recipe:
        return pipeline.recipe_for(
            self._origin.model,
            continuous_batching=self.continuous_batching,
            adapters=self._adapters,
            config_overrides=self._overrides | settings,
            hub=self._origin.hub,
        )

    def _export_to(
        self, out: PathLike | None, settings: Mapping[str, Any] | None = None, **options: Any
    ) -> Path:
        with self._origin.reading():
            return pipeline.export(
                self._origin.model,
                out,
                adapters=self._adapters,
                config_overrides={**self._overrides, **(settings or {})},
                **{"continuous_batching": self.continuous_batching, **options},
                **asdict(self._origin.hub),
            )

    def _write_qconfig(
        self, package: Path, onnx: Path, settings: CompileSettings, target: str
    ) -> None:
        """A record for people, as upstream leaves one. Nothing reads it."""
        from qiln.targets.qaic import sdk

        record = {
            "huggingface_config": self._config,
            "qpc_config": {
                "QEff_config": {"onnx_path": onnx},
                "compiler_config": {"target": target, **vars(settings)},
                "aic_sdk_config": {
                    "qaic_apps_version": sdk.version() if target == "qaic" else None
                },
            },
        }
        text = json.dumps(record, indent=1, default=str)
        with writing_to(package.parent):
            write_atomically(package.parent / "qconfig.json", text)


class Generator(Wrapper):
    """A model that generates text. It keeps its package loaded between calls."""

    has_encoder = False

    def __init__(self, origin: Origin, settings: Mapping[str, Any], name: PathLike | None) -> None:
        super().__init__(origin, settings)
        if not self._info.generates:
            raise UsageError(
                f"{self._info.name} gives vectors or scores, not text; "
                "use QEFFAutoModel or QEFFAutoModelForSequenceClassification"
            )
        if self._info.source and not self.has_encoder:
            advice = "QEFFAutoModelForSpeechSeq2Seq" if self._info.speech else "qiln.LLM"
            raise UsageError(f"{self._info.name} is an encoder-decoder; use {advice}")
        self._name = name
        self.qpc_path: Path | None = None
        self._export_dir: PathLike | None = None
        self._session: QAICInferenceSession | None = None
        self._session_key: object = None

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer that lies with the checkpoint; None if there is none."""
        name = self._name or getattr(self._origin.model, "name_or_path", self._origin.model)
        return find_hf_tokenizer(name, self._origin.hub) if name else None

    @property
    def model_hash(self) -> str:
        """Covers the config, the weights, the adapters in order, and the batching mode."""
        with self._origin.reading():
            return self._recipe().key

    @property
    def export_hash(self) -> str:
        return self.model_hash

    def _compile(
        self, onnx: Path, compile_dir: PathLike | None, settings: CompileSettings, target: str
    ) -> Path:
        name = f"qpc-{cache_key([str(onnx), target, repr(settings)])}"
        self.qpc_path = compile_onnx(
            onnx, Path(compile_dir or onnx.parent) / name, settings, target
        )
        self._write_qconfig(self.qpc_path, onnx, settings, target)
        self._compiled_with, self._session = (compile_dir, settings, target), None
        return self.qpc_path

    def _open_session(self, device_id: Sequence[int] | None) -> "QAICInferenceSession":
        from QEfficient.generation.cloud_infer import QAICInferenceSession

        if self.qpc_path is None:
            raise UsageError("there is no package to run; call compile() first")
        key = (self.qpc_path, repr(device_id))
        if self._session is None or key != self._session_key:
            self._session = None  # frees the devices before they are asked for again
            self._session, self._session_key = QAICInferenceSession(self.qpc_path, device_id), key
        return self._session

    def _own_tokenizer(self) -> Any:
        """None for the one in the package, which saves importing transformers."""
        is_packed = isinstance(self._origin.model, str) and "tokenizer" not in vars(self)
        return None if is_packed else self.tokenizer


def _without_additions(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_additions(value) if name == "text_config" and value else value
        for name, value in config.items()
        if name not in _NOT_IN_CONFIG_JSON
    }
