"""`TextGeneration`'s scheduling methods and attributes."""

from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from QEfficient.generation.text_generation_inference import (
    CloudAI100ExecInfo,
    PerfMetrics,
    TextGeneration,
    cloud_ai_100_exec_kv,
)
from tests.support.checkpoints import PAD
from tests.support.qefficient import CONTEXT, PROMPTS, assert_generated, refused


@pytest.mark.parametrize("limit", [None, 1, 14])
@pytest.mark.parametrize("settings", [{}, {"target": "onnxruntime"}, {"num_speculative_tokens": 2}])
def test_the_queue_by_hand(qpc, tokenizer, expected, settings, limit):
    path, queue = qpc(full_batch_size=2, **settings), deque(PROMPTS)
    generator = TextGeneration(tokenizer, path, is_tlm="num_speculative_tokens" in settings)
    generator.run_prefill_for_all_inputs(queue, limit)
    assert list(queue) == PROMPTS[2:]
    assert generator.decode_input_ids.tolist() == expected(PROMPTS[:2], 1)
    assert generator.decode_pos_ids.tolist() == [[len(tokenizer.encode(p))] for p in PROMPTS[:2]]
    assert generator.decode_input_ids.dtype == generator.decode_pos_ids.dtype == np.int64
    assert generator.batch_index.tolist() == [[0], [1]]
    assert generator.batch_index_prefill.tolist() == [[1]]
    assert generator.run_continuous_batching_decode(queue, limit) > 0 and not queue
    assert_generated(generator, expected(PROMPTS, limit))
    generator.run_prefill_for_all_inputs(deque(PROMPTS[3:4]), limit)
    assert generator.run_continuous_batching_decode(deque(), limit) == 0
    assert_generated(generator, expected(PROMPTS[3:4], limit))


@pytest.mark.parametrize("batching", [{"batch_size": 2}, {"full_batch_size": 2}])
def test_whole_executions_are_flat(qpc, tokenizer, expected, batching):
    generator, wanted = TextGeneration(tokenizer, qpc(**batching)), expected(PROMPTS, 4)
    texts = np.hstack(generator.generate(PROMPTS, 4).generated_texts).tolist()
    info = generator.cloud_ai_100_exec_kv_helper(PROMPTS, 4)
    assert (info.generated_texts, info.generated_ids.shape) == (texts, (5, CONTEXT))
    *figures, got = generator.regular_model_execution(PROMPTS[:2], 4)
    assert got == texts[:2] and len(figures) == 4 and min(figures) > 0
    queue = deque(PROMPTS)
    assert generator.continuous_batching_execution(PROMPTS, queue, 4)[4] == texts and not queue
    assert_generated(generator, wanted)
    assert generator.streamer.tokenizer is tokenizer


def test_a_smaller_context_is_a_limit(qpc, tokenizer, expected):
    generator = TextGeneration(tokenizer, qpc(full_batch_size=2), ctx_len=12)
    prompts = [PROMPTS[1], PROMPTS[3]]
    rows = [expected([p], 12 - len(tokenizer.encode(p)))[0] for p in prompts]
    wanted = [row + [PAD] * (12 - len(row)) for row in rows]
    assert generator.generate(prompts).generated_ids.tolist() == wanted
    generator.run_prefill_for_all_inputs(deque(prompts), None)
    generator.run_continuous_batching_decode(deque(), None)
    assert generator.generated_ids.tolist() == wanted
    with refused(ValueError, "fills ctx_len=12"):
        generator.generate(PROMPTS[2])


def test_results_compare_and_print(qpc, tokenizer, capsys):
    info = cloud_ai_100_exec_kv(tokenizer, qpc(batch_size=2), PROMPTS, generation_len=2)
    assert "Batch Performance" in capsys.readouterr().out
    parts = 2, info.generated_texts, [ids.copy() for ids in info.generated_ids]
    assert info == CloudAI100ExecInfo(*parts, perf_metrics=PerfMetrics(*info.perf_metrics))
    assert info != replace(info, generated_ids=[ids + 1 for ids in info.generated_ids])
    cloud_ai_100_exec_kv(tokenizer, qpc(), "Hi", generation_len=2)
    assert "Batch Performance" not in capsys.readouterr().out
    for nothing in ({}, {"prompt": "Hi", "generation_len": 0}):
        with refused(AssertionError, "no prompt|generation_len"):
            cloud_ai_100_exec_kv(tokenizer, qpc(), **nothing)
