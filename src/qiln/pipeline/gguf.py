"""A checkpoint from GGUF files. Nothing that is wrong with an mmproj file stops text."""

from dataclasses import replace

from qiln.checkpoint.gguf.container import read_container
from qiln.checkpoint.gguf.mmproj.reading import with_mmproj
from qiln.checkpoint.gguf.reading import GgufModel, read_gguf
from qiln.checkpoint.hub import Repository
from qiln.checkpoint.layout import CONFIG, PROCESSOR_FILES
from qiln.checkpoint.source import Checkpoint, mmproj_of
from qiln.errors import CheckpointError, UnsupportedError
from qiln.graph.assemble.tower import Tower
from qiln.graph.weights import Weights
from qiln.models import translate
from qiln.progress import notice
from qiln.tokenizer.gguf import gguf_tokenizer
from qiln.tokenizer.tokenizer import Tokenizer


def gguf_checkpoint(
    name: str, repository: Repository, files: list[str], tokenizer: Tokenizer | None
) -> Checkpoint:
    folder, mmproj = repository.folder, mmproj_of(repository, files)
    model = read_gguf([folder / file for file in files if not mmproj or file != mmproj.file])
    tokenizer = tokenizer or gguf_tokenizer(model.metadata, str(folder / files[0]))
    text = Checkpoint(name, model.config, model.tensors, model.generation_config, tokenizer)
    try:
        if model.towers:
            tower, certain = model.towers.as_mmproj(), True
        elif mmproj is None:
            return text
        elif mmproj.file in files:
            tower, certain = read_container([folder / mmproj.file]), mmproj.certain
        else:
            return replace(text, no_pictures=f"{mmproj.file} could not be downloaded")
        seeing = with_mmproj(model, tower, certain=certain)
    except (CheckpointError, UnsupportedError) as error:
        return replace(text, no_pictures=str(error))
    if fault := _fault_of_tower(model, seeing):
        for file in (PROCESSOR_FILES[0], CONFIG):
            fault = fault.replace(file, "header")
        return replace(text, no_pictures=f"{tower.path} cannot be used: {fault}")
    if mmproj and not model.towers:
        notice(f"Pictures go through {mmproj.file}.")
    return replace(text, config=seeing.config, tensors=seeing.tensors)


def _fault_of_tower(text: GgufModel, seeing: GgufModel) -> str:
    """Assembles it alone, which reads next to nothing."""
    try:
        translation = translate(seeing.config)
        if translation.tower is None:
            return translation.no_pictures
        own = {key: tensor for key, tensor in seeing.tensors.items() if key not in text.tensors}
        weights = Weights(own, translation.names)
        Tower(translation, translation.tower, weights).build()
        weights.check_all_taken(len(translation.spec.layers), drop_extra_layers=False)
    except (CheckpointError, UnsupportedError) as error:
        return str(error)
    return ""
