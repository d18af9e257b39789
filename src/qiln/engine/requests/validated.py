"""A request between its checks and its start."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from qiln.engine.requests.intake import Intake
from qiln.engine.requests.request import LoadedAdapter, Request
from qiln.engine.requests.taps import Taps
from qiln.engine.sampling.settings import Sampling
from qiln.prompt import Prompt
from qiln.runner import Floats

if TYPE_CHECKING:
    from qiln.engine.sampling.grammar import Guide


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ValidatedRequest:
    """A request that has passed every check, and holds nothing costly yet."""

    prompt: Prompt
    sampling: Sampling
    adapter: LoadedAdapter | None
    intake: Intake
    logits_out: Floats | None = None
    taps: Taps | None = None
    guide: "Guide | None" = None  # a task's own rules, in place of a grammar

    def start(self, streamed: bool) -> Request:
        intake = self.intake
        sampling = intake.with_own_stop_strings(self.sampling, self.prompt)
        return Request(
            self.prompt,
            sampling,
            ctx_len=intake.ctx_len,
            vocab_size=intake.vocab_size,
            stop_ids=intake.stop_ids,
            special_stops=intake.special_stops(sampling),
            rulebook=intake.rulebook,
            adapter=self.adapter,
            tokenizer=intake.tokenizer,
            constraint=self.guide or intake.constraint(sampling, self.prompt),
            reader=intake.reader(sampling, self.prompt),
            streamed=streamed,
            logits_out=self.logits_out,
            taps=self.taps,
        )
