"""`python -m QEfficient.cloud.infer`"""

import logging
import sys
from typing import TYPE_CHECKING, Any

from QEfficient._target import TEXT_ALONE, CompileSettings, PathLike, choose_target, qeff_home
from QEfficient.cloud._command import Command

if TYPE_CHECKING:
    from QEfficient.generation._exec_info import CloudAI100ExecInfo


def main(
    model_name: str,
    num_cores: int,
    device_group: list[int] | None = None,
    prompt: str | list[str] | None = None,
    prompts_txt_file_path: PathLike | None = None,
    aic_enable_depth_first: bool = False,
    mos: int = -1,
    batch_size: int = 1,
    full_batch_size: int | None = None,
    prompt_len: int = 32,
    ctx_len: int = 128,
    generation_len: int | None = None,
    mxfp6: bool = False,
    mxint8: bool = False,
    local_model_dir: PathLike | None = None,
    cache_dir: PathLike | None = None,
    hf_token: str | None = None,
    *,
    image_path: PathLike | None = None,
    image_url: str | None = None,
    img_size: int | None = None,
    verbose: bool = False,
    target: str | None = None,
    **compiler_options: Any,
) -> "CloudAI100ExecInfo":
    """Download, export, compile and run a model, starting at the latest stage that is cached."""
    from QEfficient._loaded import Loaded
    from QEfficient._logging import logger
    from QEfficient.generation import text_generation_inference as generation
    from QEfficient.generation.cloud_infer import QAICInferenceSession
    from qiln.checkpoint.hub import Hub
    from qiln.pipeline import prepare, stage_of

    if verbose:
        logger.setLevel(logging.INFO)
    settings = CompileSettings(
        num_cores,
        device_group,
        batch_size,
        full_batch_size,
        prompt_len,
        ctx_len,
        mxfp6,
        "mxint8" if mxint8 else "float16",
        card_options={"mos": mos, "aic_enable_depth_first": aic_enable_depth_first}
        | compiler_options,
    )
    # Checked now, so that a slip is not found only after a long compile.
    prompts = generation.get_input_prompts(prompt, prompts_txt_file_path)
    generation_len = generation.checked_length(generation_len)
    model, hub = local_model_dir or model_name, Hub(hf_token, cache_dir=cache_dir)
    if image_path is not None or image_url is not None:
        from QEfficient.cloud._about_a_picture import ask, picture_from

        picture, target = picture_from(image_path, image_url), choose_target(target)
        return ask(model, hub, settings, target, img_size, picture, prompts, generation_len)
    if img_size is not None:
        logger.warning("img_size has no effect without image_path or image_url.")
    options, overrides = (
        settings.options(choose_target(target)),
        None if stage_of(model) else TEXT_ALONE,
    )
    with qeff_home():
        package, options = prepare(
            model, options, hub=hub, config_overrides=overrides, keep_export=True
        )
    logger.info("running %s with %s", package.folder, options.chosen())
    session = QAICInferenceSession(Loaded(package, options))
    try:
        return generation.cloud_ai_100_exec_kv(
            None, package.folder, prompts, generation_len=generation_len, session=session
        )
    finally:
        session.close()


COMMAND = Command(
    "infer",
    main,
    "model_name num_cores device_group prompt prompts_txt_file_path generation_len batch_size "
    "full_batch_size prompt_len ctx_len mxfp6 mxint8 mos aic_enable_depth_first local_model_dir "
    "cache_dir hf_token image_path image_url img_size verbose",
    passes_on_unknown=True,
)

if __name__ == "__main__":
    sys.exit(COMMAND.run())
