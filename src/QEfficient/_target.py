"""Chooses the target, and turns a card's settings into that target's options."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from QEfficient._errors import NotOfferedError
from QEfficient._keywords import is_on, sift
from QEfficient._sampler import SamplerSettings
from qiln.errors import OptionError, UnsupportedError
from qiln.inputs import whole_number
from qiln.options import Options
from qiln.progress import notice
from qiln.store.cache import using_cache

PathLike = str | os.PathLike[str]

MAX_SPECULATIVE_TOKENS = 64
# A tower gives the decoder further inputs, which scripts for text do not know.
TEXT_ALONE = {"pictures": False}

_NEVER_OFFERED = {
    "enable_qnn": "the QNN compiler is not supported",
    "trust_remote_code": "Qiln never runs a checkpoint's code",
}


def qeff_home() -> AbstractContextManager[None]:
    return using_cache(os.environ.get("QEFF_HOME"))


def choose_target(asked: str | None = None) -> str:
    named = asked or os.environ.get("QILN_TARGET")
    if named:
        return Options(target=named).target
    from qiln.targets.qaic.sdk import find_compiler

    return _announced("qaic" if find_compiler() else "cpu")


@cache
def _announced(target: str) -> str:
    reason = "installed" if target == "qaic" else "not installed"
    notice(f"using the {target} target, as the Cloud AI 100 compiler is {reason} (see QILN_TARGET)")
    return target


def refuse_never_offered(given: Mapping[str, Any]) -> None:
    for name, reason in _NEVER_OFFERED.items():
        if given.get(name):
            raise UnsupportedError(f"{name} is refused: {reason}; leave it out")


def pass_over_remote_code(keywords: dict[str, Any]) -> None:
    """A family that Qiln has needs none, and any other is refused when its config is read."""
    if keywords.pop("trust_remote_code", None):
        notice("trust_remote_code has no effect: Qiln never runs a checkpoint's code")


def require_cloud(form_factor: str) -> None:
    if form_factor != "cloud":
        raise NotOfferedError(f"form_factor={form_factor!r} is not supported; use 'cloud'")


@dataclass(frozen=True)
class CompileSettings:
    """What a script asks of the compiler, whichever way it was spelt."""

    num_cores: int
    device_group: Sequence[int] | None
    batch_size: int
    full_batch_size: int | None
    prompt_len: int
    ctx_len: int
    mxfp6: bool
    kv: str
    num_speculative_tokens: int | Sequence[int] | None = None
    card_options: Mapping[str, Any] = field(default_factory=dict)  # mos and the like
    max_image_pixels: int | None = None
    sampler: SamplerSettings | None = None
    last_window: bool = False  # windowed layers hand over only their window

    def __post_init__(self) -> None:
        refuse_never_offered(self.card_options)
        object.__setattr__(self, "card_options", sift(self.card_options))
        sizes = ["num_cores", "batch_size", "prompt_len", "ctx_len"]
        for name in sizes + ([] if self.full_batch_size is None else ["full_batch_size"]):
            whole_number(name, getattr(self, name), OptionError, 1)
        if self.prompt_len <= (longest := max(self.draft_lengths, default=0)):
            raise OptionError(
                f"num_speculative_tokens={longest} needs a prefill_seq_len of {longest + 1} or "
                f"more, not {self.prompt_len}"
            )
        if self.sampler and self.draft_lengths:
            raise NotOfferedError(
                "include_sampler is refused for a speculation target; sample from its logits"
            )
        if self.full_batch_size is not None and self.batch_size != 1:
            raise OptionError(
                f"with full_batch_size, batch_size must be 1, not {self.batch_size}; leave it out"
            )

    @property
    def draft_lengths(self) -> tuple[int, ...]:
        """Empty, unless the package is to be a speculation target."""
        given = self.num_speculative_tokens
        if given is None:
            return ()
        lengths = {
            whole_number("num_speculative_tokens", k, OptionError, 0, MAX_SPECULATIVE_TOKENS)
            for k in (given if isinstance(given, Sequence) and given else [given])
        }
        return tuple(sorted(lengths))

    def used_card_options(self) -> dict[str, Any]:
        """Without those that are at their "off" value."""
        used = {k: v for k, v in self.card_options.items() if is_on(v)}
        return {k: v for k, v in used.items() if k != "mos" or v not in (-1, 0)}

    def idle_options(self, target: str) -> dict[str, Any]:
        """Those that were asked for, and mean nothing to this target."""
        idle = {} if target == "qaic" else self.used_card_options()
        if target not in ("cpu", "qaic"):
            formats = {"mxfp6": self.mxfp6, "mxint8": self.kv == "mxint8"}
            idle.update({name: True for name, asked in formats.items() if asked})
        return idle

    def options(self, target: str) -> Options:
        chosen: dict[str, Any] = {
            "target": target,
            "ctx_len": self.ctx_len,
            "prefill_chunk": self.prompt_len,
            "max_batch": self.full_batch_size or self.batch_size,
            "continuous_batching": self.full_batch_size is not None,
            "max_image_pixels": self.max_image_pixels,
        }
        if target in ("cpu", "qaic"):
            as_saved = "checkpoint" if target == "cpu" else "exact"
            chosen.update(weights="mxfp6" if self.mxfp6 else as_saved, kv=self.kv)
        if target == "qaic":
            others = self.used_card_options()
            chosen.update(
                cores=self.num_cores,
                draft_lengths=self.draft_lengths or None,
                devices=self.device_group,
                mos=others.pop("mos", None),
                depth_first=bool(others.pop("aic_enable_depth_first", False)) or None,
                compiler_options=others or None,
            )
        else:
            chosen.update(fit_to_machine(target, self.num_cores, self.device_group))
        if idle := self.idle_options(target):
            notice(f"no effect on the {target} target: {', '.join(idle)}")
        return Options.parse(**chosen)


def device_group_of(device_group: Sequence[int] | None, num_devices: int) -> Sequence[int] | None:
    whole_number("num_devices", num_devices, OptionError, 0, 1024)  # scripts give 0 for any
    if device_group is None:
        return list(range(num_devices)) if num_devices > 1 else None
    if num_devices not in (0, 1, len(device_group)):
        raise OptionError(f"num_devices={num_devices} disagrees with device_group={device_group}")
    return device_group


def fit_to_machine(
    target: str, num_cores: int | None, device_ids: Sequence[int] | None
) -> dict[str, Any]:
    """The `threads` and `devices` that come nearest to a card's cores and ids."""
    from qiln.targets.cpu import machine

    asked = list(Options.parse(devices=device_ids).devices or ())
    present = machine.list_devices() if target == "cpu" else {0: machine.allowed_cpus()}
    devices = [device for device in asked if device in present]
    if devices != asked:
        devices = (devices + [d for d in present if d not in devices])[: len(asked)]
        notice(f"this machine lacks some of the devices {asked}; using {devices}")
    allowed = machine.allowed_threads()
    if devices:
        allowed = min(allowed, sum(len(present[device]) for device in devices))
    if num_cores is not None and num_cores > allowed:
        notice(f"num_cores={num_cores} is lowered to {allowed}, which this machine allows")
    threads = None if num_cores is None else max(min(num_cores, allowed), len(devices))
    # A machine's only device needs no naming, and its threads no pinning.
    return {"threads": threads, "devices": tuple(devices) if devices and len(present) > 1 else None}
