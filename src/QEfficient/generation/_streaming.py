"""Shows an answer while it is being made."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import LLM, Generation, Result, Sampling
from qiln.engine.generation import cancelling
from qiln.engine.requests.intake import PromptLike


def print_as_it_goes(prompt: str, generation: Generation) -> Result:
    print(f"\nPrompt : {prompt}\nCompletion :", end="", flush=True)
    for piece in generation:
        print(piece.text, end="", flush=True)
    print()
    return generation.result()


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
