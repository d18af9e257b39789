"""ONNX files and compiled programs that another tool made, with the same tensor names."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from qiln.errors import OptionError, PackageError, UnsupportedError
from qiln.info import BakedAdapter, GraphForm, GraphInfo, KvShape, ModelInfo
from qiln.options import LARGEST, Options
from qiln.store.artifacts import Package
from qiln.store.disk import writing_to
from qiln.targets.fixed.cacheless import runner_for
from qiln.targets.fixed.runner import SessionRunner
from qiln.targets.fixed.signature import Signature, is_state, specialisations
from qiln.targets.qaic import TARGET
from qiln.targets.qaic.compiling import Job, compile_or_emit
from qiln.targets.qaic.sdk import PROGRAM_FOLDER
from qiln.targets.qaic.session import QaicSession
from qiln.targets.speculative import KEEP, engine_view, with_drafts
from qiln.wording import first_line

ADAPTER_NAMES = 256  # a program does not say how many adapters it holds


def compile_onnx(
    onnx: Path | str, folder: Path | str, options: Options, custom_io: Path | str | None = None
) -> Path:
    """Hands the file to the vendor's compiler as it is. Returns the program's folder."""
    graph, folder = Path(onnx).absolute(), Path(folder).absolute()
    precisions = None if custom_io is None else Path(custom_io).absolute()
    if precisions is not None and not precisions.is_file():
        raise OptionError(f"there is no custom-IO file {precisions}")
    inputs = _input_names(graph)
    decoder = GraphInfo("decoder", ("input_ids",), {"logits": 0}, form=_form(inputs, graph))
    info = ModelInfo(graph.stem, 0, LARGEST["ctx_len"], None, (decoder,), (), 0, "float32")
    if (KEEP in inputs) != bool(options.draft_lengths):
        raise OptionError(
            f"num_speculative_tokens goes with the input {KEEP}, which {graph} "
            + ("has; give it" if KEEP in inputs else "lacks; leave it out")
        )
    options = TARGET.resolve(replace(options, target=TARGET.name), info)
    job = Job(
        options,
        with_drafts(specialisations(decoder, options), options.draft_lengths),
        [name for name in inputs if is_state(name)],
        lambda _, opsets: dict.fromkeys(opsets, graph),
        precisions,
    )
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        compile_or_emit(job, folder, into=folder / PROGRAM_FOLDER)
    return folder / PROGRAM_FOLDER


def open_qpc(
    folder: Path | str, devices: Sequence[int] | None = None
) -> tuple[Package, SessionRunner]:
    """Reads the shapes from the program. Its adapters, if it has any, are named "1", "2", ..."""
    folder = Path(folder).absolute()
    session = QaicSession(folder, devices)
    try:
        view = engine_view(session)
        info = _describe(view.signature, folder)
        runner = runner_for(view, info, info.main)
    except BaseException:
        session.close()
        raise
    signature, lengths = session.signature, None
    if KEEP in signature.inputs:
        decodes = range(1, len(signature.allowed_shapes)) or [0]
        lengths = tuple(signature.dims(KEEP, choice)[0] - 1 for choice in decodes)
    options = Options(
        draft_lengths=lengths,
        target=TARGET.name,
        ctx_len=runner.limits.ctx_len,
        max_batch=runner.limits.page_count,
        prefill_chunk=session.signature.dims("input_ids")[1],
        continuous_batching=info.main.form == "slots",
        devices=tuple(devices) if devices else None,
    )
    return Package(folder, "foreign", info, options, {}), runner


def graph_form(onnx: Path) -> GraphForm:
    return _form(_input_names(onnx), onnx)


def _input_names(graph: Path) -> list[str]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(graph, format="protobuf", load_external_data=False)
    except (OSError, DecodeError) as error:
        raise PackageError(f"{graph} cannot be read as ONNX: {first_line(error)}") from error
    if any(node.domain == "qiln" for node in model.graph.node):
        raise OptionError(f"{graph} is a Qiln export, which must be lowered; use `qiln compile`")
    return [each.name for each in model.graph.input]


def _form(inputs: Collection[str], source: Path) -> GraphForm:
    states = {name for name in inputs if re.fullmatch(r"past_(key|value)\.[0-9]+", name)}
    needed = {"input_ids", "position_ids" if states else "attention_mask"}
    allowed = needed | states | {"lora_ids"} | ({"batch_index", KEEP} if states else set())
    if odd := sorted((set(inputs) - allowed) | (needed - set(inputs))):
        raise UnsupportedError(
            f"{source} is not a known form of decoder: it has or lacks {', '.join(odd[:5])}; "
            "export the model with Qiln"
        )
    return "slots" if "batch_index" in inputs else "plain" if states else "cacheless"


def _describe(signature: Signature, folder: Path) -> ModelInfo:
    form = _form(signature.inputs, folder)
    if form != "cacheless" and signature.dims("input_ids", -1)[1] != 1:
        raise UnsupportedError(
            f"{folder} has no one-token decode step and no input {KEEP}; compile it again"
        )
    caches = [signature.dims(name) for name in signature.states if name.startswith("past_key")]
    context = caches[0][-2] if caches else signature.dims("input_ids")[1]
    adapters = ADAPTER_NAMES if "lora_ids" in signature.inputs else 0
    vocab_size = signature.dims("logits")[-1]
    kv = tuple(KvShape(dims[1] if len(dims) == 4 else 1, dims[-1]) for dims in caches)
    return ModelInfo(
        name=folder.name,
        vocab_size=vocab_size,
        trained_context=context,
        max_context=context,
        graphs=(GraphInfo("decoder", ("input_ids",), {"logits": vocab_size}, kv=kv, form=form),),
        sites=(),
        parameters=0,
        weight_type="float16",
        adapters=tuple(BakedAdapter(str(each), str(each)) for each in range(1, adapters + 1)),
    )
