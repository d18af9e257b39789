"""A package that is open, for the engine and for hand-written loops alike."""

import logging
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from QEfficient._package import EXPORT_AGAIN, draft_lengths, find_package
from QEfficient._target import PathLike, choose_target, fit_to_machine, qeff_home
from qiln import LLM, progress
from qiln.errors import AdapterError, OptionError, PackageError
from qiln.options import Options
from qiln.pipeline import stage_of
from qiln.runner import Runner
from qiln.store.artifacts import Package
from qiln.store.manifest import read_manifest, read_package
from qiln.targets import get_target
from qiln.targets.fixed.runner import SessionRunner
from qiln.targets.fixed.session import Session
from qiln.targets.ragged_session import RaggedSession
from qiln.targets.speculative import ColumnByColumn, WithoutDrafts
from qiln.tokenizer.tokenizer import Tokenizer

_POLL_SECONDS = 0.001


class Loaded:
    """One open package. Its named-tensor program and its engine share weights and KV memory."""

    def __init__(
        self,
        package: Package,
        options: Options,
        runner: Runner | None = None,
        drafts: tuple[int, ...] = (),
    ) -> None:
        self.package, self.options, self.path = package, options, package.folder
        self.draft_lengths = options.draft_lengths or drafts
        self._runner = runner or get_target(options.target).open(package, options)
        self._opened, self._engine = ExitStack(), ExitStack()
        self._opened.callback(self._runner.close)
        self.close = weakref.finalize(self, self._opened.close)
        self.program = self._open_program()
        self._opened.callback(self.program.close)
        self._opened.callback(self._engine.close)
        signature = self.program.signature
        self.ctx_len = self._runner.limits.ctx_len
        slots = "batch_index" in signature.inputs
        self.full_batch_size = signature.dims("input_ids", -1)[0] if slots else None
        self.pad_id, self.stop_ids = 0, package.info.stop_ids
        self._llm: LLM | None = None
        self._tokenizer: Any = None
        self._tokenizer_state: object = None
        self._engine_may_run = False

    def _open_program(self) -> Session:
        if not isinstance(self._runner, SessionRunner):
            return RaggedSession(self._runner, self.package.info, self.options, self.draft_lengths)
        session = self._runner.session
        if isinstance(session, WithoutDrafts):
            return session.inner
        return ColumnByColumn(session, self.draft_lengths) if self.draft_lengths else session

    def llm(self, tokenizer: Any) -> LLM:
        """The engine, which is kept for as long as the caller's tokenizer stays the same."""
        self.program.require_active()
        state = _state_of(tokenizer)
        if self._llm is None or tokenizer is not self._tokenizer or state != self._tokenizer_state:
            self._llm = None
            self._engine.close()
            drafts = max(self.draft_lengths, default=0) if self._runner.limits.ragged else 0
            # No prefix cache, since the program writes to the same pages behind its back.
            self._llm = self._engine.enter_context(
                LLM.from_runner(
                    self.package,
                    self._runner,
                    self.options,
                    tokenizer=tokenizer,
                    prefix_cache=False,
                    speculate="lookup" if drafts else None,
                    draft_tokens=drafts or None,
                    own_runner=False,
                )
            )
            self._tokenizer, self._tokenizer_state = tokenizer, state
            self._take_special_ids(self._llm.tokenizer)
        self._engine_may_run = True
        return self._llm

    def engine(self, tokenizer: Any) -> LLM:
        """The `llm`, for a caller who will generate, and so overwrite what the program holds."""
        if isinstance(self.program, RaggedSession):
            self.program.forget_states()
        return self.llm(tokenizer)

    def idle_program(self) -> Session:
        """Waits for the engine, which keeps stepping behind a stream that is paused or dropped."""
        while self._engine_may_run and self._llm is not None:
            stats = self._llm.stats()
            if stats.error or not stats.running + stats.waiting:
                break
            time.sleep(_POLL_SECONDS)
        self._engine_may_run = False
        return self.program

    def adapter_name(self, lora_id: int) -> str | None:
        names = [None, *(adapter.name for adapter in self.package.info.adapters)]
        if lora_id not in range(len(names)):
            raise AdapterError(
                f"there is no adapter id {lora_id!r}; this package has 0 (the base model) to "
                f"{len(names) - 1}"
            )
        return names[int(lora_id)]

    def enable_debug_logs(self) -> None:
        if enable := getattr(self.program, "enable_debug_logs", None):
            enable()
        else:
            progress.logger.setLevel(logging.DEBUG)
        progress.logger.debug("%s is open with %s", self.path, self.options.chosen())

    def require_same(self, qpc_path: PathLike, device_ids: Sequence[int] | None) -> None:
        folder = find_package(qpc_path)
        if stage_of(folder) == "package":
            same = read_manifest(folder, "package").key == self.package.key
            same = same and (
                self.options.target == "qaic"  # whose key covers them
                or draft_lengths(folder, self.package.key) == self.draft_lengths
            )
        else:
            same = folder.resolve() == self.path.resolve()
        if not same:
            raise OptionError(
                f"the session holds another package ({self.path}, as it was when loaded) than "
                f"{qpc_path}; make a new QAICInferenceSession for it"
            )
        on_card = self.options.target == "qaic" and self.options.devices and device_ids is not None
        if on_card and Options.parse(devices=device_ids).devices != self.options.devices:
            raise OptionError(f"the session is on devices {self.options.devices}, not {device_ids}")

    def _take_special_ids(self, tokenizer: Tokenizer | None) -> None:
        eos, pad = (tokenizer.eos_id, tokenizer.pad_id) if tokenizer else (None, None)
        vocabulary = range(self._runner.limits.vocab_size)
        stops = [n for n in (eos, *self.package.info.stop_ids) if n is not None and n in vocabulary]
        self.stop_ids = tuple(dict.fromkeys(stops))
        self.pad_id = pad if pad is not None and pad in vocabulary else next(iter(stops), 0)


def _state_of(tokenizer: Any) -> object:
    """The settings that scripts change between calls."""
    names = ("eos_token_id", "pad_token_id", "bos_token_id", "add_bos_token", "add_eos_token")
    added = getattr(tokenizer, "added_tokens_decoder", ())
    return [len(added), *(getattr(tokenizer, name, None) for name in names)]


def load_package(
    qpc_path: PathLike, device_ids: Sequence[int] | None, target: str | None = None
) -> Loaded:
    """A package that Qiln compiled runs on its own target."""
    folder = find_package(qpc_path)
    if stage_of(folder) != "package":
        if choose_target(target) != "qaic":
            raise PackageError(f"{folder} holds a card's binary from another tool; {EXPORT_AGAIN}")
        from qiln.targets.qaic.foreign import open_qpc

        package, runner = open_qpc(folder, Options.parse(devices=device_ids).devices)
        return Loaded(package, package.options, runner)
    with qeff_home():
        package = read_package(folder)
    options = package.options
    if target not in (None, options.target):
        raise OptionError(f"{folder} was compiled for {options.target}; compile it for {target}")
    if options.target != "qaic":
        devices = options.devices if device_ids is None else device_ids
        options = replace(options, **fit_to_machine(options.target, options.threads, devices))
    elif device_ids is not None:
        # Resolving refuses a number of devices that the program was not compiled for.
        options = get_target("qaic").resolve(
            replace(options, devices=Options.parse(devices=device_ids).devices), package.info
        )
    return Loaded(package, options, drafts=draft_lengths(folder, package.key))
