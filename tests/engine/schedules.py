"""Random workloads, and a loop that runs them on a random schedule, recording every logit."""

import random
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from qiln import Sampling
from qiln.engine.batcher import Batcher
from qiln.engine.requests.request import Request
from qiln.errors import RequestError
from qiln.prompt import Prompt, Span
from tests.support.fake_runner import FakeTower
from tests.support.two_graphs import source_of


@dataclass(frozen=True)
class Job:
    prompt: list
    sampling: Sampling
    adapter: object = None
    spans: tuple = ()


@dataclass
class Trace:
    logits: list = field(default_factory=list)  # the bytes of each row that a token was picked from
    outcome: tuple = ()


def random_jobs(rng, count, ctx_len, adapters=(None,), vocab=256, overflows=None):
    """Prompts share stems, so that the prefix cache matters, and repeat, so that lookup does."""
    stems = [(rng.choices(range(vocab), k=rng.randint(3, 9)) * ctx_len) for _ in range(2)]
    jobs = []
    for _ in range(count):
        prompt = rng.choice(stems)[: rng.randint(0, ctx_len * 2 // 3)]
        prompt += rng.choices(range(vocab), k=rng.randint(0 if prompt else 1, 6))
        if overflows is not None and rng.random() < 0.2:
            prompt.insert(rng.randint(0, len(prompt)), overflows)
        sampling = Sampling(
            max_tokens=rng.randint(1, ctx_len // 2),
            temperature=rng.choice([0, 0, 0.8]),
            top_k=rng.choice([0, 3]),
            seed=rng.getrandbits(64),
            frequency_penalty=rng.choice([0, 0, 0.3]),
            logit_bias=rng.choice([None, dict.fromkeys(prompt[-2:], 9.0)]),
            logprobs=rng.choice([None, 2]),
            prompt_logprobs=rng.choice([None, None, None, 0]),
        )
        jobs.append(Job(prompt, sampling, rng.choice(adapters)))
    return jobs


def with_spans(rng, jobs, longest_two_way):
    """Each place has a few spans that differ in one thing, so prompts share up to some of them."""
    places, start = [], rng.randint(0, 6)
    for _ in range(3):
        count = rng.randint(1, 9)
        one, other = (source_of(np.full((count, 1), value)) for value in (1, 2))
        usual = Span(start, start + count, one, two_way=count <= longest_two_way and count % 3 > 0)
        changes = [
            {"source": other},
            {"source": None},
            {"positions": [start] * count},
            {"two_way": False},
            {"token_type": 1},
        ]
        places.append([usual] * 4 + [None, *(replace(usual, **each) for each in changes)])
        start += count + rng.choice([0, 3])
    chosen = ((job, filter(None, map(rng.choice, places))) for job in jobs)
    return [
        replace(job, spans=tuple(span for span in spans if span.end <= len(job.prompt)))
        for job, spans in chosen
    ]


def run_schedule(batcher, jobs, ctx_len, rng, cancel_chance=0.0):
    """A trace per job; None for one that was cancelled. The pages are audited at every step."""
    traces, arrivals = {}, defaultdict(list)
    for job in jobs:
        request = Request(
            Prompt(job.prompt, job.spans),
            job.sampling,
            ctx_len=ctx_len,
            adapter=job.adapter,
            streamed=rng.random() < 0.5,
        )
        request.client = rng.choice([request.client, "one", "one", "another"])
        traces[request] = _traced(request)
        arrivals[rng.randrange(2 * len(jobs))].append(request)
    clock, scheduler = 0, batcher.scheduler
    spans, beside = batcher.spans, []  # the work that another thread would be doing
    if spans:
        spans.start = beside.append
    while arrivals or batcher.busy or beside:
        if beside and rng.random() < 0.3:
            beside.pop()()
        events = [event for request in arrivals.pop(clock, []) for event in batcher.add(request)]
        if batcher.busy and rng.random() < cancel_chance:
            events += batcher.cancel(
                rng.choice(
                    [*scheduler.running, *scheduler.waiting, *(spans.waiting if spans else ())]
                )
            )
        if batcher.busy:
            events += batcher.step()
        scheduler.audit()
        assert not spans or spans.held.keys() <= {*scheduler.running, *scheduler.waiting}
        for request, piece in events:
            if isinstance(piece, RequestError):
                traces[request].outcome = ("failed", str(piece))
            elif piece.finish_reason == "cancelled":
                traces[request] = None
            elif result := piece.result:
                scores = result.logprobs, result.top_logprobs, result.prompt_logprobs
                traces[request].outcome = result.token_ids, result.finish_reason, *scores
        clock += 1
        assert clock < 100_000
    assert not any(kind.slots.count - kind.slots.available for kind in batcher.memory.kinds)
    assert not spans or not (spans.held or spans.waiting)
    return list(traces.values())


def run_solo(runner, jobs):
    ctx_len = runner.limits.ctx_len
    return [
        run_schedule(
            Batcher(runner, spans=FakeTower.span_rows()), [job], ctx_len, random.Random(0)
        )[0]
        for job in jobs
    ]


def assert_same(traces, solo):
    for index, (got, want) in enumerate(zip(traces, solo, strict=True)):
        assert want.outcome and (want.logits or want.outcome[0] == "failed")
        assert got is None or got == want, f"job {index} differs from its solo run"


def _traced(request):
    trace, pick = Trace(), request.sampler.pick

    def recording_pick(logits, position):
        least = np.sort(logits)[-request.top_k] if request.top_k else -np.inf
        trace.logits.append(np.maximum(logits, least).tobytes())  # the others may be unfinished
        return pick(logits, position)

    request.sampler.pick = recording_pick
    return trace
