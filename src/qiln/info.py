"""What every later stage needs to know of a model, without opening its graph."""

from dataclasses import dataclass
from typing import Any, Literal

from qiln.errors import UnsuitedOption, UnsupportedError
from qiln.record import Record

# "plain": one cache row per batch row. "slots": `batch_index` picks the cache row.
# "cacheless": `input_ids` and a left-padded `attention_mask` in, no KV.
GraphForm = Literal["plain", "slots", "cacheless"]

# What a graph can take besides positions and its memories. Each has an entry for every token.
Input = Literal[
    "input_ids",
    "token_type_ids",  # 1 in the second text of a pair
    "pool_from",  # just one entry: earlier positions are left out of a mean or a maximum
    "rows",  # float32 [tokens, row_width], in place of the tokens' embeddings
    "row_mask",  # beside "input_ids": 1 for the tokens that take their row
    "rotary_positions",  # what RoPE turns by, if not the token's position; one for each axis
    "table_rows",  # [tokens, table_taps]: the rows of a position table that are added,
    "table_weights",  # each times its float32 weight
    "visible_until",  # the last position that the token sees, if not its own
    "segment_ids",  # in some layers, a token sees only those that have its number
    "row_padding",  # where a row holds several steps of a signal, how many of the last are absent
]
# "logits" and "hidden" have a row for each token that is wanted, and "pooled" one for a whole text.
# An encoder's "memory" is the keys and values that its decoder attends to, layer by layer.
# "alignment" is the weights with which some heads do that: [heads, the source's tokens] in a row.
Output = Literal["logits", "hidden", "pooled", "memory", "alignment"]

PoolKind = Literal["first", "last", "mean", "max", "none"]  # "none" keeps a row for each token


@dataclass(frozen=True, eq=False, repr=False)
class KvShape(Record):
    heads: int
    head_dim: int
    window: int | None = None
    # If any, the cache is latent: keys serve as values too, and so many rotated columns are kept
    # in the values' place.
    rotary: int = 0

    @property
    def widths(self) -> tuple[int, int]:
        """Of one head, in `past_key` and in `past_value`."""
        return self.head_dim, self.rotary or self.head_dim

    @property
    def numbers(self) -> int:
        """For each position."""
        return self.heads * sum(self.widths)


@dataclass(frozen=True, eq=False, repr=False)
class NormSite(Record):
    """A norm whose weight or bias an adapter can replace."""

    name: str  # `Norm.out`
    module: str
    size: int
    offset: float = 0.0  # its gain is its weight plus this
    graph: str | None = None  # None: the main one


@dataclass(frozen=True, eq=False, repr=False)
class Site(Record):
    """A projection or embedding that an adapter can change, and its place in the checkpoint.

    A fused module (such as GPT-2's `c_attn`) has several sites, each with some of its rows.
    """

    name: str  # `Projection.site` or `Embed.site`
    module: str  # the transformers module's full path, such as "model.layers.0.self_attn.q_proj"
    inputs: int  # the vocabulary, for an embedding
    module_outputs: int
    rows: tuple[tuple[int, int], ...]  # [start, stop) runs of the module's outputs, in our order
    embedding: bool = False
    # Of the base weight, for the embedding and the head: PEFT often saves an unchanged copy.
    fingerprint: str = ""
    graph: str | None = None  # None: the main one
    transposed: bool = False  # its product runs backwards, from the rows to the module's inputs

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and inputs of its product."""
        rows = sum(stop - start for start, stop in self.rows)
        return (self.inputs, rows) if self.transposed else (rows, self.inputs)


@dataclass(frozen=True, eq=False, repr=False)
class BakedAdapter(Record):
    name: str
    digest: str


@dataclass(frozen=True, eq=False, repr=False)
class ModuleNames(Record):
    """How checkpoints and adapters may spell a model's modules."""

    # Paths are the same module if these replacements, in this order, make them equal. Expert 3 is
    # then "....experts.3.gate_proj", "up_proj" and "down_proj". Stacked, all of a layer's are
    # "....experts.gate_up_proj" ("up_proj" if they have no gates) and "down_proj".
    renames: tuple[tuple[str, str], ...] = ()
    # Modules that are never run: outermost ones, such as "visual", or whole canonical paths.
    passed_over: tuple[str, ...] = ()
    router: str = "gate"  # beside "experts"
    interleaved: bool = False  # the rows of gate_up_proj alternate; else the gate's come first
    transposed: bool = False  # the layers' modules hold their matrices as [inputs, outputs]

    def canonical(self, path: str) -> str:
        path = f".{path}."
        for old, new in self.renames:
            path = path.replace(old, new)
        return path[1:-1]

    def passes_over(self, path: str) -> bool:
        return self.passed_over_around(path) is not None

    def passed_over_around(self, path: str) -> str | None:
        outermost = path.removeprefix("model.").partition(".")[0]
        if outermost in self.passed_over:
            return outermost
        inner = (name for name in self.passed_over if "." in name)
        return next((x for x in inner if f"{self.canonical(path)}.".startswith(f"{x}.")), None)


@dataclass(frozen=True, eq=False, repr=False)
class PoolingInfo(Record):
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
    ends_at: int | Literal["largest"] | None = None  # a text is cut after the first such token id
    padded_to: int | None = None  # every text gets this length, and its padding is read too
    normalized: bool = False
    dimensions: int | None = None  # only this many of a vector's first values are kept
    cuts_start: bool = False  # truncation drops a text's start, not its end
    problem_type: str = ""  # of a classifier, as in config.json
    dense: tuple[str, ...] = ()  # an embedder's steps before any last normalising, in words
    longest: int | None = None  # the most tokens of a text, where an adapter has its own limit
    counts_padding: bool = False  # its graph gives the padding token a position, and should not
    # How texts go into the chat template: "flat", "structured", "auto" or "none"; "" if unsaid.
    message_form: str = ""
    template_settings: str = ""  # its variables, and its name as chat_template, in JSON

    @property
    def entailment(self) -> int | None:
        """Which label says that the first text of a pair implies the second."""
        found = (n for n, label in enumerate(self.labels) if label.lower().startswith("entail"))
        return next(found, None)


@dataclass(frozen=True, eq=False, repr=False)
class TokenRules(Record):
    """What generation_config.json asks of every reply, under transformers' names."""

    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0  # for a decoder, the "encoder" input is the prompt
    encoder_repetition_penalty: float = 1.0
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: int | None = None
    exponential_decay_length_penalty: tuple[int, float] | None = None
    stop_strings: tuple[str, ...] = ()


DRAFT = "draft"  # the graph of a draft head, which guesses tokens from the last states of another
VISION = "vision"  # the graph that makes rows of a picture


@dataclass(frozen=True, eq=False, repr=False)
class PictureInfo(Record):
    """How a picture becomes part of a prompt."""

    family: str  # the module of `qiln.media.families` that arranges it
    settings: dict[str, Any]  # that module's `Settings`
    placeholder: int  # the token whose place a row of the picture takes
    patch_pixels: int = 0  # for each token of the vision graph; 0 if its inputs have one size
    two_way: bool = False  # the decoder attends both ways within a picture
    adds_bos: bool = False  # the chat template may leave it to the tokenizer
    guessed: bool = False  # no processor gave the settings, so only their geometry can be trusted


@dataclass(frozen=True, eq=False, repr=False)
class SpeechInfo(Record):
    """How a model turns sound into text."""

    family: str  # the module of `qiln.llm.transcribe.families` that does it
    settings: dict[str, Any]  # that module's own


ENCODER = "encoder"  # the graph that reads an encoder-decoder's source, or a recogniser's sound


@dataclass(frozen=True, eq=False, repr=False)
class SourceInfo(Record):
    """Of an encoder-decoder, whose main graph attends across to what the encoder makes."""

    start: tuple[int, ...] = ()  # the decoder's first tokens, where the source is a text
    alignment_heads: tuple[tuple[int, int], ...] = ()  # layers and heads, in ascending order


@dataclass(frozen=True, eq=False, repr=False)
class GraphInfo(Record):
    """What one graph of a model takes, gives and remembers."""

    name: str  # such as "decoder", "encoder" or "vision"
    inputs: tuple[Input, ...]
    outputs: dict[Output, int]  # their widths; the first is the graph's result
    row_width: int = 0  # of the input "rows"
    kv: tuple[KvShape, ...] = ()  # one per layer that owns a cache
    states: tuple[tuple[int, ...], ...] = ()  # the shape of each recurrent state of one sequence
    whole_inputs: bool = False  # an input is never split into chunks, as when attention looks ahead
    form: GraphForm = "plain"
    length: int | None = None  # the most tokens of one input; None leaves that to `ctx_len`
    rotary_axes: int = 1
    table_taps: int = 0
    merge: int = 1  # so many neighbouring tokens give one row; any left at the end give none
    skip: int = 0  # so many of the first tokens give no row
    cross: tuple[KvShape, ...] = ()  # one per layer that attends to the encoder's "memory"
    borrows_kv: bool = False  # it only reads `kv`, which the model that it serves writes

    def entry_shape(self, name: Input) -> tuple[int, ...]:
        """Of what one token has of that input."""
        if name == "rotary_positions" and self.rotary_axes > 1:
            return (self.rotary_axes,)
        if name in ("table_rows", "table_weights"):
            return (self.table_taps,)
        return (self.row_width,) if name == "rows" else ()

    @property
    def result(self) -> Output:
        return next(iter(self.outputs))

    @property
    def width(self) -> int:
        return self.outputs[self.result]

    @property
    def generates(self) -> bool:
        return self.result == "logits"


@dataclass(frozen=True, eq=False, repr=False)
class ModelInfo(Record):
    name: str
    vocab_size: int
    trained_context: int  # the length that the checkpoint advertises
    max_context: int | None  # a hard limit, as with learned positions or dynamic RoPE
    graphs: tuple[GraphInfo, ...]  # prompts go to the first
    sites: tuple[Site, ...]
    parameters: int
    weight_type: str  # the type that holds most of the checkpoint's weights
    adapters: tuple[BakedAdapter, ...] = ()  # `lora_ids` 1, 2, ...
    stop_ids: tuple[int, ...] = ()
    token_rules: TokenRules | None = None
    packed_bits: int = 0  # of a code, in most of a quantised checkpoint's packed weights
    norms: tuple[NormSite, ...] = ()
    module_names: ModuleNames = ModuleNames()
    pooling: PoolingInfo = PoolingInfo()  # of a model that does not generate
    pictures: PictureInfo | None = None
    no_pictures: str = ""  # why a multimodal checkpoint's tower cannot be used
    source: SourceInfo | None = None
    speech: SpeechInfo | None = None

    @property
    def main(self) -> GraphInfo:
        return self.graphs[0]

    @property
    def generates(self) -> bool:
        return self.main.generates

    @property
    def has_draft_head(self) -> bool:
        return any(graph.name == DRAFT for graph in self.graphs)

    def require_whole_model(self) -> None:
        if self.main.name == DRAFT:
            raise UnsupportedError(
                f"{self.name} is a draft head, which cannot run alone; load the model that it "
                f"was made for on the cpu target, and give this as speculate"
            )

    def graph(self, name: str | None = None) -> GraphInfo:
        """Without a name, the main one."""
        for graph in self.graphs:
            if name in (None, graph.name):
                return graph
        known = ", ".join(graph.name for graph in self.graphs)
        raise UnsupportedError(f"{self.name} has no graph {name!r}; it has {known}")

    def output_tensors(self, graph: GraphInfo) -> dict[Output, str]:
        """The outputs' names in ONNX, where the result has the name that QEfficient gives it."""
        scores = graph.generates or (
            graph.name == self.main.name and (self.pooling.labels or self.speech)
        )
        return {name: name for name in graph.outputs} | {
            graph.result: "logits" if scores else "output"
        }

    def file_name(self, graph: GraphInfo, main_file: str) -> str:
        """Beside the main graph's model.onnx, say, the graph "vision" has model.vision.onnx."""
        stem, _, suffix = main_file.rpartition(".")
        return main_file if graph.name == self.main.name else f"{stem}.{graph.name}.{suffix}"

    def check_context(self, ctx_len: int) -> None:
        if self.max_context is not None and ctx_len > self.max_context:
            raise UnsuitedOption(
                f"ctx_len={ctx_len} is beyond the {self.max_context} positions that {self.name} "
                f"has; use {self.max_context} or less",
                "ctx_len",
                self.trained_context,
            )
