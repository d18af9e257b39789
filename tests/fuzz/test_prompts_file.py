import json

from qiln import Sampling
from qiln.batch.prompts import BadLine, PromptsFile, open_lines
from qiln.batch.records import json_line, record
from qiln.chat.conversation import templated
from qiln.errors import QilnError, RequestError
from tests.support.checkpoints import save_tiny_tokenizer
from tests.support.fake_runner import fake_llm
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json

LINES = [
    {"prompt": "caf\u00e9", "temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 1, "stop": ["x"]},
    {"messages": [{"role": "user", "content": "hi"}], "adapter": None, "id": {"row": [1]}},
    {"prompt": [1, 2], "logit_bias": {"5": -1}, "logprobs": 2, "prompt_logprobs": 0, "raw": True},
    {"prompt": "a", "max_tokens": 2, "repetition_penalty": 1.1, "stop_token_ids": [3]},
]


def test_any_prompts_file_gives_results_or_refusals(tmp_path):
    save_tiny_tokenizer(tmp_path)
    path = tmp_path / "prompts"

    def attempt(rng):
        lines = rng.sample(LINES, 2)
        if by_value := rng.random() < 0.5:
            lines[0] = mutate_json(rng, lines[0])
        text = (
            "\r\n".join(map(json.dumps, lines)) if by_value or rng.random() < 0.7 else "a\n\u732b\n"
        )
        data = text.encode(
            rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
        )
        path.write_bytes(data if by_value else mutate_bytes(rng, data))
        prompts = PromptsFile(open_lines(str(path), None), str(path))
        refusals = []
        for item in prompts.entries(Sampling(max_tokens=2), None, False):
            try:
                if isinstance(item, BadLine):
                    raise RequestError(item.problem)
                prompt = templated(item.prompt, item.raw, None, has_template=True)
                outcome = llm.submit(prompt, item.sampling, item.adapter).result()
            except QilnError as error:
                refusals.append(outcome := error)
            assert json.loads(json_line(record(item, outcome)))["line"] == item.line
        assert llm.stats().error is None
        if refusals:
            raise refusals[0]

    with fake_llm(tmp_path) as llm:
        accepted, refused = fuzz(attempt, rounds=600)
    assert accepted > 30 and refused > 30
