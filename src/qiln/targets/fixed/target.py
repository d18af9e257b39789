"""The options that fixed-shape targets have in common, with their defaults and refusals."""

from dataclasses import fields, replace
from importlib import import_module
from typing import ClassVar

from qiln.errors import OptionError, TargetError
from qiln.info import GraphForm, ModelInfo
from qiln.options import Options
from qiln.targets.base import longest_picture
from qiln.wording import install_command

_SHARED_OPTIONS = frozenset(
    {"target", "weights", "kv", "ctx_len", "max_batch", "prefill_chunk", "continuous_batching"}
    | {"max_image_pixels"}
)


class FixedTarget:
    name: ClassVar[str]
    own_options: ClassVar[frozenset[str]]
    # The first of each is the default; None leaves it to the device.
    weight_formats: ClassVar[tuple[str, ...]] = ("exact",)
    kv_formats: ClassVar[tuple[str | None, ...]]
    library: ClassVar[str | None] = None  # from the extra of the target's name
    default_batch: ClassVar[int] = 1
    default_context: ClassVar[int] = 1024
    default_chunk: ClassVar[int] = 64

    def require_library(self) -> None:
        try:
            if self.library:
                import_module(self.library)
        except ImportError as error:
            fix = install_command(self.name)
            raise TargetError(
                f"the {self.name} target needs {self.library} ({error}); run: {fix}"
            ) from error

    def graph_form(self, options: Options) -> GraphForm:
        slots = options.continuous_batching
        if slots is None:
            slots = (options.max_batch or self.default_batch) > 1
        return "slots" if slots else "plain"

    def resolve(self, options: Options, info: ModelInfo) -> Options:
        info.require_whole_model()
        self.refuse_foreign_options(options)
        slots = info.main.form == "slots"
        if options.continuous_batching not in (None, slots):
            raise OptionError(
                f"continuous_batching={not slots} does not fit this export's graph; "
                f"export again with continuous_batching={not slots}"
            )
        ctx_len, chunk = self._lengths(options, info)
        return replace(
            self.resolve_formats(options),
            ctx_len=ctx_len,
            prefill_chunk=chunk,
            max_batch=options.max_batch or (self.default_batch if slots else 1),
            continuous_batching=slots,
        )

    def refuse_foreign_options(self, options: Options) -> None:
        for field in fields(options):
            known = field.name in _SHARED_OPTIONS or field.name in self.own_options
            if not known and getattr(options, field.name) is not None:
                raise OptionError(
                    f"the {self.name} target cannot honour {field.name}; leave it out "
                    f"(its own options are {', '.join(sorted(self.own_options))})"
                )

    def resolve_formats(self, options: Options) -> Options:
        weights = self._choose("weights", options.weights, self.weight_formats)
        return replace(options, weights=weights, kv=self._choose("kv", options.kv, self.kv_formats))

    def _choose(self, option: str, given: str | None, known: tuple[str | None, ...]) -> str | None:
        if given is not None and given not in known:
            raise OptionError(
                f"the {self.name} target cannot honour {option}={given!r}; "
                f"choose {' or '.join(filter(None, known))}, or use target='cpu'"
            )
        return given or known[0]

    def _lengths(self, options: Options, info: ModelInfo) -> tuple[int, int]:
        ctx_len, chunk = options.ctx_len, options.prefill_chunk
        usual = min(self.default_context, info.trained_context)
        if info.main.form == "cacheless":
            if ctx_len and chunk and ctx_len != chunk:
                raise OptionError(
                    f"a cacheless graph has one window, so prefill_chunk={chunk} cannot differ "
                    f"from ctx_len={ctx_len}; give one of them"
                )
            # A model that generates runs the whole window for every token.
            window = min(usual, 2 * self.default_chunk) if info.generates else usual
            ctx_len = chunk = ctx_len or chunk or window
        ctx_len = ctx_len or usual
        info.check_context(ctx_len)
        # A chunk is an upper limit, and no prompt is longer than the context.
        chunk = chunk or max(self.default_chunk, longest_picture(info, options))
        return ctx_len, min(chunk, ctx_len)
