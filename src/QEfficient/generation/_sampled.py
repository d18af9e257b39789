"""Generation by a package's own sampler, which only its named tensors reach."""

from collections import deque
from collections.abc import Iterator, Sequence
from time import perf_counter

from QEfficient._loaded import Loaded
from QEfficient.generation._stepping import Stepper
from qiln.engine.results import Piece, Result, Timings
from qiln.tokenizer.detokenizer import Detokenizer
from qiln.tokenizer.tokenizer import Tokenizer


class _Reply:
    def __init__(
        self, loaded: Loaded, tokenizer: Tokenizer, prompt: Sequence[int], lora_id: int
    ) -> None:
        self.prompt, self.lora_id = prompt, lora_id
        self.pieces: deque[Piece] = deque()
        self.result: Result | None = None
        self.queued = self._first_token = 0.0
        self._stop_ids, self._detokenizer = loaded.stop_ids, Detokenizer(tokenizer, prompt)
        self._text, self._ids = "", list[int]()

    def add(self, token: int, is_last: bool, seconds: float) -> None:
        self._first_token = self._first_token or seconds
        stop = token if token in self._stop_ids else None
        text, ids = (self._detokenizer.push(token), [token]) if stop is None else ("", [])
        self._text += text
        self._ids += ids
        if is_last:
            self.result = Result(
                self._text,
                self._ids,
                "length" if stop is None else "stop",
                stop,
                len(self.prompt),
                0,
                Timings(self.queued, self._first_token, seconds, 0.0),
            )
        self.pieces.append(Piece(text, ids, result=self.result))


def sampled_streams(
    loaded: Loaded,
    stepper: Stepper,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    lora_ids: Sequence[int],
    limit: int,
) -> list[Iterator[Piece]]:
    """A stream for each prompt. Reading any of them steps them all."""
    replies = [_Reply(loaded, tokenizer, *each) for each in zip(prompts, lora_ids, strict=True)]
    steps = _steps(loaded, stepper, deque(replies), limit)

    def stream(reply: _Reply) -> Iterator[Piece]:
        while reply.pieces or reply.result is None:
            if reply.pieces:
                yield reply.pieces.popleft()
            else:
                next(steps)

    return list(map(stream, replies))


def _steps(loaded: Loaded, stepper: Stepper, waiting: deque[_Reply], limit: int) -> Iterator[None]:
    start, owners = perf_counter(), dict[int, _Reply]()
    rows = loaded.program.signature.dims("input_ids")[0]
    while waiting or owners:
        firsts = range(0, len(stepper.generated_ids), rows)
        free = [first for first in firsts if owners.keys().isdisjoint(range(first, first + rows))]
        if waiting and free:
            batch = [waiting.popleft() for _ in range(min(rows, len(waiting)))]
            for reply in batch:
                reply.queued = perf_counter() - start
            stepper.prefill([x.prompt for x in batch], free[0], [x.lora_id for x in batch])
            stepped = dict(enumerate(batch, free[0]))
        else:
            stepper.decode(stepper.decode_inputs(), limit, most_steps=1)
            stepped = owners
        inputs = stepper.decode_inputs()
        live = stepper.live(inputs, limit)
        for slot, reply in stepped.items():
            reply.add(int(inputs["input_ids"][slot, 0]), not live[slot], perf_counter() - start)
        owners = {slot: reply for slot, reply in (owners | stepped).items() if live[slot]}
        with loaded.paused():
            yield
