"""LLaVA's projector, which Mistral 3 has too: an MLP on the output of one of the tower's layers."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.spec import ModelSpec
from qiln.models.towers.spec import Project, Seeing, Step, TowerSpec

TOWER, PROJECTOR = "vision_tower", "multi_modal_projector"
RENAMES = (
    (".vision_encoder.", f".{TOWER}."),
    (".vision_projection.", f".{PROJECTOR}."),
    (f".model.{TOWER}.", f".{TOWER}."),
    (f".model.{PROJECTOR}.", f".{PROJECTOR}."),
    (f".{TOWER}.vision_model.", f".{TOWER}."),
)


def placeholder(config: Config, text: ModelSpec, default: int) -> int:
    config.set_spellings(image_token_id=("image_token_id", "image_token_index"))
    config.set_defaults(image_token_id=default)
    return config.size("image_token_id", least=0, most=text.vocab_size - 1)


def projected(config: Config, text: ModelSpec, tower: TowerSpec, steps: tuple[Step, ...]) -> Seeing:
    """The `steps` come between the tower and the MLP."""
    config.set_defaults(projector_hidden_act="gelu")
    activation = config.choice("projector_hidden_act", parts.ACTIVATIONS)
    bias, count = config.flag("multimodal_projector_bias"), len(tower.layers)
    used = _layers_used(config, count)
    later = (f"{TOWER}.{tower.names.layers}.{index}" for index in range(used, count))
    tower = replace(
        tower,
        layers=tower.layers[:used],
        after=(
            *steps,
            Project(f"{PROJECTOR}.linear_1", text.width, bias, activation),
            Project(f"{PROJECTOR}.linear_2", text.width, bias),
        ),
        renames=RENAMES,
        unused=(*later, *tower.unused),
    )
    return Seeing(tower, text)


def _layers_used(config: Config, count: int) -> int:
    """The setting is an index into a list of the first layer's input and each layer's output."""
    given = config.get("vision_feature_layer")
    index = given[0] if isinstance(given, list) and len(given) == 1 else given
    if type(index) is not int or not 0 < abs(index) <= count:
        config.refuse("vision_feature_layer", f"it must name one of the tower's {count} layers")
    return index % (count + 1)
