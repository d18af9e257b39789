"""The request bodies: OpenAI's for embeddings, and those of Cohere, Jina and vLLM for the rest."""

from typing import Annotated, Literal

from pydantic import Field

from qiln.serve.bodies import Body, Listed, expected

MAX_INPUTS = 2048
MAX_REPEATED = 2**22  # characters of the prompt and the query, counted once for each text

Inputs = Annotated[
    str | Listed[str] | Listed[int] | Listed[Listed[int]],
    expected("a text, a list of token ids, or a list of either"),
]
Pair = Annotated[Listed[str], Field(min_length=2, max_length=2)]


class PooledBody(Body):
    model: str | None = None
    user: str = ""
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's way to ask for the same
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
    documents: Listed[Annotated[str | Document, expected('a text, or {"text": ...}')]]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True
    raw_scores: bool = False


class ClassifyBody(PooledBody):
    input: Annotated[
        str | Listed[str | Pair] | Listed[int] | Listed[Listed[int]],
        expected("a text, a list of token ids, or a list of texts, pairs of texts or token ids"),
    ]
