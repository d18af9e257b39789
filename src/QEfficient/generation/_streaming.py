"""Shows an answer while it is being made."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qiln import LLM, Result, Sampling
from qiln.engine.generation import cancelling
from qiln.engine.requests.intake import PromptLike
from qiln.engine.results import Piece


def print_as_it_goes(prompt: str, pieces: Iterable[Piece]) -> Result:
    print(f"\nPrompt : {prompt}\nCompletion :", end="", flush=True)
    for piece in pieces:
        print(piece.text, end="", flush=True)
    print()
    return result_of([piece])


def result_of(pieces: Iterable[Piece]) -> Result:
    *_, last = pieces
    assert last.result is not None
    return last.result


def generate_with_streamer(
    llm: LLM, prompts: Sequence[PromptLike], sampling: Sampling, adapter: str | None, streamer: Any
) -> list[Result]:
    """A transformers streamer, if there is one, is given the first row."""
    with cancelling() as generations:
        generations.extend(llm.submit_all(prompts, sampling, adapter, stream=streamer is not None))
        if streamer is not None:
            streamer.put(np.array(llm.check(prompts[0], adapter=adapter)))
            for piece in generations[0]:
                for token in piece.token_ids:
                    streamer.put(np.array([token]))
            streamer.end()
        return [generation.result() for generation in generations]
