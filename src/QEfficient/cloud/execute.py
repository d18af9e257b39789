"""`python -m QEfficient.cloud.execute`"""

import sys
from typing import TYPE_CHECKING

from QEfficient._target import PathLike
from QEfficient.cloud._command import Command

if TYPE_CHECKING:
    from QEfficient.generation._exec_info import CloudAI100ExecInfo


def main(
    model_name: str,
    qpc_path: PathLike,
    device_group: list[int] | None = None,
    local_model_dir: PathLike | None = None,
    prompt: str | list[str] | None = None,
    prompts_txt_file_path: PathLike | None = None,
    generation_len: int | None = None,
    cache_dir: PathLike | None = None,
    hf_token: str | None = None,
    full_batch_size: int | None = None,
    *,
    target: str | None = None,
) -> "CloudAI100ExecInfo":
    """Run a compiled package, with the named model's tokenizer."""
    from QEfficient._loaded import load_package
    from QEfficient._package import tokenizer_of
    from QEfficient.generation import text_generation_inference as generation
    from QEfficient.generation.cloud_infer import QAICInferenceSession
    from qiln.checkpoint.hub import Hub

    prompts = generation.get_input_prompts(prompt, prompts_txt_file_path)
    loaded, hub = load_package(qpc_path, device_group, target), Hub(hf_token, cache_dir=cache_dir)
    try:
        return generation.cloud_ai_100_exec_kv(
            tokenizer_of(local_model_dir or model_name, hub, loaded.package),
            qpc_path,
            prompts,
            generation_len=generation_len,
            full_batch_size=full_batch_size,
            is_tlm=bool(loaded.draft_lengths),
            session=QAICInferenceSession(loaded),
        )
    finally:
        loaded.close()


COMMAND = Command(
    "execute",
    main,
    "model_name qpc_path device_group prompt prompts_txt_file_path generation_len "
    "full_batch_size local_model_dir cache_dir hf_token",
)

if __name__ == "__main__":
    sys.exit(COMMAND.run())
