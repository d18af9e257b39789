"""The request bodies: OpenAI's for embeddings, and those of Cohere, Jina and vLLM for the rest."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Literal

from pydantic import Field, model_validator

from qiln.serve.bodies import Body, ListOf, Salted, expected

MAX_INPUTS = 2048
MAX_SCORED = 2**14  # texts times labels
MAX_REPEATED = 2**22  # characters of the prompt and the query, counted once for each text

Inputs = Annotated[
    str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]],
    expected("a text, a list of token ids, or a list of either"),
]
Pair = Annotated[ListOf[str], Field(min_length=2, max_length=2)]


class PooledBody(Salted):
    unsupported = frozenset(
        {"dimensions", "instruction", "task", "messages", "rank_fields", "output_dimension"}
    )

    model: str | None = None
    user: str = ""
    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # vLLM's; -1 is the context
    # Other servers' fields, with only the values that change nothing.
    truncation_direction: Literal["right", "Right"] = "right"
    truncation_side: Literal["right"] = "right"
    normalize: Literal[True] = True
    use_activation: Literal[True] = True
    add_special_tokens: Literal[True] = True
    prompt: str | None = None
    prompt_name: str | None = None


class EmbeddingsBody(PooledBody):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    allow_token_ids: bool = False  # the client vouches that they are this model's own


class Document(Body):
    text: str


class RerankBody(PooledBody):
    query: str
    documents: ListOf[Annotated[str | Document, expected('a text, or {"text": ...}')]] = []
    max_tokens_per_doc: int | None = Field(None, ge=1)  # Cohere's
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True
    raw_scores: bool = False
    # TEI's, which ask for its form of reply.
    texts: ListOf[str] | None = None
    return_text: bool = False

    @model_validator(mode="after")
    def _one_list(self) -> "RerankBody":
        if len(self.model_fields_set & {"documents", "texts"}) != 1:
            raise ValueError("give documents or texts, and not both")
        return self


class ClassifyBody(PooledBody):
    input: Annotated[
        str | ListOf[str | Pair] | ListOf[int] | ListOf[ListOf[int]],
        expected("a text, a list of token ids, or a list of texts, pairs of texts or token ids"),
    ]
    labels: ListOf[str] | None = None
    hypothesis_template: str | None = None
    multi_label: bool = False


class TagBody(Body):
    model: str | None = None
    user: str = ""
    input: Annotated[str | ListOf[str], expected("a text, or a list of texts")]
    aggregation: str | None = None
    stride: int | None = None
