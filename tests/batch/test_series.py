"""A pandas Series in the place of a list."""

import pandas as pd
import pytest

from qiln import Sampling
from qiln.errors import RequestError

FEW = Sampling(max_tokens=4)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_a_series_goes_by_position_and_a_missing_adapter_is_the_base(llm, dtype):
    prompts, names = ["a", "b", "a"], ["sql", None, None]
    samplings = [FEW, Sampling(max_tokens=2), FEW]
    got = llm.generate(
        pd.Series(prompts, [2, 0, 1], dtype),
        pd.Series(samplings),
        pd.Series(names, [1, 2, 0], dtype),
    )
    want = [result.token_ids for result in llm.generate(prompts, samplings, names)]
    assert [result.token_ids for result in got] == want and want[0] != want[2]


def test_a_series_of_messages_is_a_conversation(llm):
    messages = [{"role": "user", "content": "hi"}]
    assert llm.chat(pd.Series(messages, [7]), FEW).text == llm.chat(messages, FEW).text


def test_a_series_gives_choices_and_stop_strings():
    labels = pd.Series(["yes", "no"], [5, 3])
    assert Sampling(choices=labels, stop=labels) == Sampling(choices=[*labels], stop=[*labels])


def test_a_missing_prompt_and_a_whole_frame_are_refused(llm):
    with pytest.raises(RequestError, match=r"prompts\[0\] is missing"):
        llm.generate(pd.Series([float("nan"), "a"]), FEW)
    with pytest.raises(RequestError, match="one of its columns"):
        llm.generate(pd.DataFrame({"text": ["a"]}), FEW)
