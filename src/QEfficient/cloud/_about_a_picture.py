"""`infer` with a picture. It needs no processor: Qiln arranges the picture itself."""

from dataclasses import replace
from time import perf_counter
from typing import Any

from QEfficient._loaded import Loaded
from QEfficient._logging import logger
from QEfficient._pictures.fetching import is_url, load_picture
from QEfficient._pictures.questions import conversations
from QEfficient._target import CompileSettings, PathLike, qeff_home
from QEfficient.generation._exec_info import (
    CloudAI100ExecInfo,
    measured_info,
    print_latency_stats_kv,
)
from QEfficient.generation._streaming import print_as_it_goes
from qiln import Sampling
from qiln.checkpoint.hub import Hub
from qiln.engine.generation import cancelling
from qiln.errors import OptionError
from qiln.inputs import whole_number
from qiln.media.pictures import open_picture
from qiln.pipeline import prepare
from qiln.progress import notice

_TEXT_PROMPT_LEN, _TEXT_CONTEXT = 32, 128  # the flags' defaults
_PICTURE_CONTEXT = 2048


def picture_from(path: PathLike | None, url: str | None) -> Any:
    if url is None:
        return open_picture(path)
    if not is_url(url):
        raise OptionError(
            "image_url must begin with http:// or https://; for a file, use image_path"
        )
    if path is not None:
        logger.warning("Both image_url and image_path were given; the URL is used.")
    return load_picture(url)


def ask(
    model: PathLike,
    hub: Hub,
    settings: CompileSettings,
    target: str,
    img_size: int | None,
    picture: Any,
    prompts: list[str],
    generation_len: int | None,
) -> CloudAI100ExecInfo:
    options = settings.options(target)
    if img_size is not None:
        side = whole_number("img_size", img_size, OptionError, 1, 2**13)
        options = replace(options, max_image_pixels=side**2)
    if settings.prompt_len == _TEXT_PROMPT_LEN:  # the target knows what must run in one piece
        options = replace(options, prefill_chunk=None)
    if settings.ctx_len == _TEXT_CONTEXT:
        notice(f"ctx_len is {_PICTURE_CONTEXT}, as a picture would not fit in {_TEXT_CONTEXT}")
        options = replace(options, ctx_len=_PICTURE_CONTEXT)
    with qeff_home():
        package, options = prepare(model, options, hub=hub, keep_export=True)
    loaded, start = Loaded(package, options), perf_counter()
    try:
        llm = loaded.engine(None)
        asked = conversations(prompts, [picture] * len(prompts))
        with cancelling() as runs:
            sampling = Sampling(max_tokens=generation_len, stop_token_ids=loaded.stop_ids)
            runs.extend(llm.submit_all(asked, sampling, stream=True))
            results = list(map(print_as_it_goes, prompts, runs))
    finally:
        loaded.close()
    seconds = perf_counter() - start
    info = measured_info(settings.batch_size, results, loaded.ctx_len, loaded.pad_id, seconds)
    print_latency_stats_kv(prompts, info)
    return info
