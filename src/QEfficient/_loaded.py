"""A package that is open, for the engine and for hand-written loops alike."""

import logging
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from QEfficient._package import EXPORT_AGAIN, Views, find_package, is_vision_folder, read_views
from QEfficient._sampler import WithSampler
from QEfficient._target import PathLike, choose_target, fit_to_machine, qeff_home
from QEfficient._windows import LastWindow, from_rings, spans, windows_of
from qiln import LLM, progress
from qiln.errors import AdapterError, OptionError, PackageError, RequestError
from qiln.info import VISION
from qiln.options import Options
from qiln.pipeline import stage_of
from qiln.runner import Runner
from qiln.store.artifacts import Package
from qiln.store.manifest import read_manifest, read_package
from qiln.targets import get_target
from qiln.targets.base import options_for
from qiln.targets.fixed.runner import SessionRunner
from qiln.targets.fixed.session import Session
from qiln.targets.fixed.signature import Array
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
        views: Views | None = None,
        graph: str | None = None,
    ) -> None:
        self.package, self.options, self.path = package, options, package.folder
        views = views or Views()
        self.draft_lengths = options.draft_lengths or views.draft_lengths
        self.views = replace(views, draft_lengths=self.draft_lengths)
        self.graph = package.info.graph(graph)
        self._runner = runner or get_target(options.target).open(package, options, graph)
        self._opened, self._engine = ExitStack(), ExitStack()
        self._opened.callback(self._runner.close)
        self.close = weakref.finalize(self, self._opened.close)
        self.ctx_len = self._runner.limits.ctx_len
        self.program = self._plain = self._open_program()
        self._windows = windows_of(self.graph, self.ctx_len)
        if views.last_window and self._windows:
            self.program = LastWindow(self.program, self._windows)
        if views.sampler:
            self.program = WithSampler(self.program, views.sampler)
        self._opened.callback(self.program.close)
        self._opened.callback(self._engine.close)
        signature = self.program.signature
        slots = "batch_index" in signature.inputs
        self.full_batch_size = signature.dims("input_ids", -1)[0] if slots else None
        self.pad_id, self.stop_ids = 0, package.info.stop_ids
        self._llm: LLM | None = None
        self._tokenizer: Any = None
        self._tokenizer_state: object = None
        self._engine_may_run = False
        self._runs = 0
        self._has_run = False  # the program, since the engine last generated
        self._overwritten: set[int] = set()  # slots that the engine has taken from the program

    def _open_program(self) -> Session:
        if not isinstance(self._runner, SessionRunner):
            info = self.package.info
            options = options_for(info, self.graph, self.options)
            return RaggedSession(self._runner, info, options, self.draft_lengths, self.graph)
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
        if self.views.sampler:
            raise OptionError("this call cannot use the package's sampler; compile without one")
        if isinstance(self._plain, RaggedSession):
            self._plain.forget_states()
        if self._has_run:
            self._overwritten, self._has_run = set(range(self._runner.limits.max_chunks)), False
        return self.llm(tokenizer)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Between the runs of a generation call, whose KV no other loop may go on from."""
        runs, self._overwritten = self._runs, set(range(self._runner.limits.max_chunks))
        yield
        if self._runs != runs:
            raise RequestError("the session was used while this stream was paused; start it again")
        self._overwritten.clear()

    def run(self, inputs: Mapping[str, Array], *outputs_and_sizes: Any) -> dict[str, Array]:
        """The program's `run`, unless a row would go on from KV that is no longer its own."""
        program = self.idle_program()
        starts = {slot: x.start for slot, x in spans(inputs).items()} if self._overwritten else {}
        if starts and inputs.keys() >= set(program.signature.states):
            self._overwritten.clear()
        if lost := [slot for slot, start in starts.items() if start and slot in self._overwritten]:
            raise RequestError(
                f"a generation call has overwritten the KV of slot {lost[0]}; prefill it again "
                "from position 0, or generate on another session"
            )
        inputs = from_rings(inputs, program.signature, self._windows)
        self._runs += 1
        outputs = program.run(self._with_usual_values(inputs), *outputs_and_sizes)
        self._overwritten -= starts.keys()
        self._has_run = True
        return outputs

    def _with_usual_values(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """A decoder that takes pictures has further inputs, which a loop over text leaves out."""
        positions = inputs.get("position_ids")
        absent = [name for name in self.graph.inputs if name != "input_ids" and name not in inputs]
        if positions is None or not absent:
            return inputs
        usual: dict[str, Array] = {}
        for name in absent:
            shape = *positions.shape, *self.graph.entry_shape(name)
            usual[name] = np.zeros(shape, self.program.signature.binding(name).dtype)
            if name in ("rotary_positions", "visible_until"):
                usual[name].T[:] = positions.T
        return {**usual, **inputs}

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
        if enable := getattr(self._plain, "enable_debug_logs", None):
            enable()
        else:
            progress.logger.setLevel(logging.DEBUG)
        progress.logger.debug("%s is open with %s", self.path, self.options.chosen())

    def require_same(self, qpc_path: PathLike, device_ids: Sequence[int] | None) -> None:
        folder = find_package(qpc_path)
        if stage_of(folder) == "package":
            same = read_manifest(folder, "package").key == self.package.key
            views = read_views(folder, self.package.key)
            if self.options.target == "qaic":  # whose key covers them
                views = replace(views, draft_lengths=self.draft_lengths)
            same = same and views == self.views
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
    path = Path(qpc_path).expanduser()
    graph = VISION if is_vision_folder(path) else None
    folder = find_package(path.absolute().parent if graph else path)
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
    return Loaded(package, options, views=read_views(folder, package.key), graph=graph)
