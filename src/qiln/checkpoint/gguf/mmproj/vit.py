"""The projector types whose tower is SigLIP or CLIP."""

from qiln.checkpoint.changes import less_one
from qiln.checkpoint.gguf.conversion import Config
from qiln.checkpoint.gguf.mmproj.conversion import EPS, SCALE_FACTOR, Mmproj
from qiln.progress import notice

TOWER, PROJECTOR = "vision_tower", "multi_modal_projector"
_LAYER_NAMES = {
    "ln1": "layer_norm1",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_OUTER_NAMES = {
    "patch_embd": "embeddings.patch_embedding",
    "position_embd": "embeddings.position_embedding",
    "class_embd": "embeddings.class_embedding",
    "pre_ln": "pre_layrnorm",
    "post_ln": "post_layernorm",
}


def idefics3(file: Mmproj) -> Config:
    file.goes_with("llama", last="mm.model.fc")
    vision = _tower(file, "model.vision_model")
    tile = vision["image_size"]
    file.rename("", {"mm.model.fc": "model.connector.modality_projection.proj"})
    longest = file.size("vision.preproc_image_size", 4 * tile)
    return file.wrapper(
        "idefics3",
        vision,
        {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}},
        scale_factor=file.size(SCALE_FACTOR),
        image_token_id=file.token("<image>"),
    )


def gemma3(file: Mmproj) -> Config:
    file.goes_with("gemma3", last="mm.input_projection", axis=1)
    vision = _tower(file, TOWER)
    side = vision["image_size"]
    file.change("mm.soft_emb_norm", less_one)
    names = {
        "mm.soft_emb_norm": f"{PROJECTOR}.mm_soft_emb_norm",
        "mm.input_projection.weight": f"{PROJECTOR}.mm_input_projection_weight",
    }
    file.rename("", names)
    return file.wrapper(
        "gemma3",
        vision,
        {"size": {"height": side, "width": side}},
        mm_tokens_per_image=(side // vision["patch_size"] // file.size(SCALE_FACTOR, 4)) ** 2,
        # Some files end their vocabulary before the placeholder, whose row is never used.
        image_token_id=file.token("<image_soft_token>", "<pad>"),
    )


def lfm2(file: Mmproj) -> Config:
    file.goes_with("lfm2", "lfm2moe", "lfm3", last="mm.2")
    file.as_pixel_rows("patch_embd")
    # Where the last layer's output is not used, the converter keeps it but does not count it.
    if unused := [key for key in file.tensors if key.startswith(f"blk.{file.layers}.")]:
        notice(f"passing over {len(unused)} tensors of the tower's last layer, which is not run")
        file.tensors = {key: tensor for key, tensor in file.tensors.items() if key not in unused}
    places, join = file.matrix("position_embd")[0], file.size(SCALE_FACTOR, 2)
    vision = {**_tower(file, TOWER), "num_patches": places}
    settings = {
        "downsample_factor": join,
        "projector_hidden_size": file.matrix("mm.1")[0],
        "projector_bias": file.has("mm.1.bias"),
        "projector_use_layernorm": file.has("mm.input_norm"),
        "image_token_id": file.token("<image>"),
    }
    names = {"mm.input_norm": "layer_norm", "mm.1": "linear_1", "mm.2": "linear_2"}
    file.rename("", under(PROJECTOR, names))
    processor = {
        "encoder_patch_size": vision["patch_size"],
        "downsample_factor": join,
        "min_tiles": file.size("vision.preproc_min_tiles", 2),
        "max_tiles": file.size("vision.preproc_max_tiles", 10),
        "tile_size": file.size("vision.preproc_tile_size", 512),
        "max_pixels_tolerance": file.get("vision.preproc_max_pixels_tolerance", float, 2.0),
    }
    return file.wrapper("lfm2_vl", vision, processor, **settings)


def llava(file: Mmproj) -> Config:
    """The converter has cut off the layers after the one whose output is used."""
    file.goes_with("llama", "qwen2", "phi3", last="mm.2")
    file.require("vision.feature_layer", [file.layers])
    file.require("vision.mm_patch_merge_type", "flat")
    file.require("vision.mm_projector_type", "mlp2x_gelu")
    file.require("vision.image_grid_pinpoints", [])  # LLaVA 1.6 cuts tiles
    vision = _tower(file, TOWER, gelu="gelu")
    side = vision["image_size"]
    file.rename("", under(PROJECTOR, {"mm.0": "linear_1", "mm.2": "linear_2"}))
    return file.wrapper(
        "llava",
        vision,
        {"size": side, "crop_size": side},
        vision_feature_layer=-1,
        image_token_id=file.token("<image>", "<unk>"),  # the first release has no placeholder
    )


def under(root: str, names: dict[str, str]) -> dict[str, str]:
    return {old: f"{root}.{new}" for old, new in names.items()}


def _tower(file: Mmproj, root: str, gelu: str = "gelu_pytorch_tanh") -> Config:
    vision = {
        **file.layer_sizes(),
        "image_size": file.size("vision.image_size"),
        "layer_norm_eps": file.get(EPS, float),
        "hidden_act": file.activation(gelu),
    }
    file.rename(f"{root}.encoder.layers", _LAYER_NAMES | under(root, _OUTER_NAMES))
    return vision
