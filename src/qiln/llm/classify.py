"""Classifying, and reranking, which is classifying pairs with a single label."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from qiln.engine.requests.pooled import PooledInput
from qiln.engine.requests.request import LoadedAdapter
from qiln.errors import RequestError, UnsupportedError
from qiln.llm.pooled import PooledJob, tasks_of
from qiln.llm.texts import Text, list_texts
from qiln.prompt import Prompt
from qiln.runner import Floats

if TYPE_CHECKING:
    from qiln.llm.pair_template import PairTemplate


@dataclass(frozen=True, eq=False)
class Classification:
    label: str  # the one with the highest score
    logits: Floats  # a raw score for each of `labels`
    labels: tuple[str, ...]
    probs: Floats  # what transformers' pipeline makes of the logits
    problem_type: str = ""  # as in config.json, which decides that


class _ScoringJob(PooledJob):
    """A cross-encoder may have been trained with its texts in a chat template."""

    def _template(self, adapter: LoadedAdapter | None) -> "PairTemplate | None":
        pooling = self._pooler.pooling_of(adapter)
        tokenizer = self._pooler.requests.intake_of(adapter).tokenizer
        saved = pooling.message_form not in ("", "none")
        # Where no file says, CrossEncoder uses a template, and transformers' pipeline does not.
        guessed = not pooling.message_form and self.task == "rerank"
        if tokenizer is None or not (saved or (guessed and tokenizer.has_chat_template)):
            return None
        from qiln.llm.pair_template import PairTemplate

        template = PairTemplate(tokenizer, pooling)
        if template.carries_pairs():
            return template
        if saved and self.task == "rerank":
            raise UnsupportedError(
                f"the chat template of {self._pooler.info.name} has no place for the roles query "
                "and document; give the template that it was trained with (chat_template)"
            )
        return None

    def _read(self, texts: list[Any], adapter: LoadedAdapter | None) -> Iterator[list[PooledInput]]:
        if (template := self._template(adapter)) is None:
            return super()._read(texts, adapter)
        prompt, own = self._prompts[adapter], dict(self._pooler.pooling_of(adapter).prompts)
        if prompt and prompt not in own.values() and not template.carries(prompt):
            raise RequestError("this model's template has no place for a prompt; leave it out")
        reader = self._pooler.reader(adapter).within(self._longest)
        prompts = reader.read_messages(texts, prompt, self._truncate, template)
        return ([self._input(each, adapter)] for each in prompts)


class ClassifyJob(_ScoringJob):
    task = "classify"

    def classified(self, rows: Iterable[Floats]) -> list[Classification]:
        poolings = map(self._pooler.pooling_of, self._adapters)
        return [
            Classification(
                own.labels[int(row.argmax())],
                row,
                own.labels,
                probabilities(row, own.problem_type),
                own.problem_type,
            )
            for row, own in zip(rows, poolings, strict=True)
        ]


class RerankJob(_ScoringJob):
    task = "rerank"
    argument = "documents"

    def _adapter_named(self, name: str | None) -> LoadedAdapter | None:
        """A language model can rerank too, if its template was written for that."""
        adapter = self._pooler.requests.adapters.get(name)
        template = self._template(adapter) if self._generates(adapter) else None
        return adapter if template and template.names_the_roles() else super()._adapter_named(name)

    def _generates(self, adapter: LoadedAdapter | None) -> bool:
        info = self._pooler.info
        return "generate" in tasks_of(info, adapter) and info.source is None

    def _input(self, prompt: Prompt, adapter: LoadedAdapter | None) -> PooledInput:
        if not self._generates(adapter):
            return super()._input(prompt, adapter)
        intake = self._pooler.requests.intake_of(adapter)
        yes, no = map(intake.tokenizer_for("reranking").backend.token_to_id, ("yes", "no"))
        if yes is None or no is None:
            raise UnsupportedError(f"{self._pooler.info.name} has no tokens for yes and no")
        return PooledInput(
            prompt, intake.vocab_size, adapter, lambda rows: rows[-1, [yes]] - rows[-1, [no]]
        )

    def scores(self, rows: Iterable[Floats]) -> Floats:
        return np.fromiter((row[0] for row in rows), np.float32, len(self))


def probabilities(logits: Floats, problem_type: str = "") -> Floats:
    """The softmax; the sigmoid of a lone label or of independent ones; a regression's values."""
    if problem_type == "regression":
        return logits
    scores = logits.astype(np.float64)
    alone = problem_type == "multi_label_classification" or len(scores) == 1
    total = np.logaddexp(scores, 0) if alone else np.logaddexp.reduce(scores)
    return np.asarray(np.exp(scores - total), np.float32)


def paired(query: str, documents: Any) -> list[Text]:
    listed = list_texts(documents, "documents")
    if not all(isinstance(text, str) for text in (query, *listed)):
        raise RequestError("rerank takes a text as its query, and a list of texts as its documents")
    return [(query, cast(str, document)) for document in listed]
