"""What every later stage needs to know of a model, without opening its graph."""

from dataclasses import dataclass, field
from typing import Literal

from qiln.errors import OptionError
from qiln.lora import NormSite, Site

# "plain": one cache row per batch row. "slots": `batch_index` picks the cache row.
# "cacheless": `input_ids` and a left-padded `attention_mask` in, no KV.
GraphForm = Literal["plain", "slots", "cacheless"]

PoolKind = Literal["first", "last", "mean", "max", "none"]  # "none" keeps a row for each token


@dataclass(frozen=True)
class KvShape:
    heads: int
    head_dim: int
    window: int | None = field(default=None, compare=False)  # older manifests do not state it


@dataclass(frozen=True)
class BakedAdapter:
    name: str
    digest: str


@dataclass(frozen=True)
class ModuleNames:
    """How checkpoints and adapters may spell a model's modules."""

    # Paths are the same module if these replacements, in this order, make them equal. Expert 3 is
    # then "....experts.3.gate_proj", "up_proj" and "down_proj". Stacked, all of a layer's are
    # "....experts.gate_up_proj" ("up_proj" if they have no gates) and "down_proj".
    renames: tuple[tuple[str, str], ...] = ()
    passed_over: tuple[str, ...] = ()  # modules that text does not go through, such as "visual"
    router: str = "gate"  # beside "experts"
    interleaved: bool = False  # the rows of gate_up_proj alternate; else the gate's come first
    transposed: bool = False  # the layers' modules hold their matrices as [inputs, outputs]

    def canonical(self, path: str) -> str:
        path = f".{path}."
        for old, new in self.renames:
            path = path.replace(old, new)
        return path[1:-1]

    def passes_over(self, path: str) -> bool:
        return path.removeprefix("model.").partition(".")[0] in self.passed_over


@dataclass(frozen=True)
class PoolingInfo:
    """How an embedder or classifier takes its texts, and what its output means."""

    kind: PoolKind = "mean"
    labels: tuple[str, ...] = ()  # of a classifier; an embedder has none
    untrained: tuple[str, ...] = ()  # sites that the checkpoint lacks, and an adapter must bring
    token_types: bool = False  # the second text of a pair is marked
    pad_id: int | None = None  # a decoder classifies by the last token that is not this one
    prompts: tuple[tuple[str, str], ...] = ()  # names, and what each puts before a text
    default_prompt: str | None = None  # one of those names
    skips_prompt: bool = False  # its tokens are left out of the pooling
    lower_case: bool = False
    normalized: bool = False
    dimensions: int | None = None  # only this many of a vector's first values are kept


# For the exports that were made before families stated their own.
_FIRST_RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
    (".embed_out.", ".lm_head."),
)


@dataclass(frozen=True)
class ModelInfo:
    name: str
    vocab_size: int
    trained_context: int  # the length that the checkpoint advertises
    max_context: int | None  # a hard limit, as with learned positions or dynamic RoPE
    kv: tuple[KvShape, ...]  # one per layer that owns a cache
    sites: tuple[Site, ...]
    parameters: int
    weight_type: str  # the type that holds most of the checkpoint's weights
    form: GraphForm = "plain"
    adapters: tuple[BakedAdapter, ...] = ()  # `lora_ids` 1, 2, ...
    stop_ids: tuple[int, ...] = ()
    packed_bits: int = 0  # of a code, in most of a quantised checkpoint's packed weights
    states: tuple[tuple[int, ...], ...] = ()  # the shape of each recurrent state of one sequence
    pooled_width: int = 0  # if not 0, the output is one vector this wide for each text
    whole_inputs: bool = False  # a text is never split into chunks, as when attention looks ahead
    norms: tuple[NormSite, ...] = ()
    module_names: ModuleNames = ModuleNames(_FIRST_RENAMES)
    pooling: PoolingInfo = PoolingInfo()  # counts only with a `pooled_width`

    @property
    def output(self) -> Literal["logits", "pooled"]:
        return "pooled" if self.pooled_width else "logits"

    @property
    def output_name(self) -> str:
        """In the ONNX graph."""
        return "output" if self.pooled_width and not self.pooling.labels else "logits"

    def check_context(self, ctx_len: int) -> None:
        if self.max_context is not None and ctx_len > self.max_context:
            raise OptionError(
                f"ctx_len={ctx_len} is beyond the {self.max_context} positions that {self.name} "
                f"has; use {self.max_context} or less"
            )
