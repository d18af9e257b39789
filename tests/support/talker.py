"""A model whose replies a test writes, and can hold up in mid-sentence."""

import threading

import numpy as np

from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer
from tests.support.checkpoints import CHAT_TEMPLATE, EOS, save_tiny_tokenizer
from tests.support.fake_runner import FakeRunner, fake_llm

PAUSE = "\ue000"  # in a reply: wait here until `resume`


class Talker:
    """Answers every prompt with `text`, and keeps them in `prompts`."""

    def __init__(self, folder, template=CHAT_TEMPLATE, **limits):
        folder.mkdir(exist_ok=True)
        save_tiny_tokenizer(folder)
        backend = load_tokenizer(folder).backend
        backend.add_tokens(["<think>", "</think>", PAUSE])
        templates = {"default": template} if template else {}
        self._tokenizer = Tokenizer(backend, {"bos_token": "<s>"}, templates)
        self._pause, self._size = backend.token_to_id(PAUSE), backend.get_vocab_size()
        self._resumed = threading.Semaphore(0)
        self._rest = {}  # of each reply, by the tokens so far
        self.reset()
        sizes = {"ctx_len": 1024, "max_tokens": 1024, "page_size": 16, "page_count": 256, **limits}
        runner = FakeRunner(self._logits, vocab_size=self._size, **sizes)
        self.llm = fake_llm(folder, runner, stop_ids=(EOS,), tokenizer=self._tokenizer)
        self.llm.take_turns = lambda turns: None  # or one that pauses would hold up the others

    def reset(self):
        self.prompts, self.text = [], "Hello."

    def resume(self):
        self._resumed.release()

    def _logits(self, history, adapter):
        rest = self._rest.pop(tuple(history), None)
        if rest is None:
            self.prompts.append(self._tokenizer.decode(history))
            rest = [*self._tokenizer.encode(self.text, False), EOS]
        if rest[0] == self._pause:
            self._resumed.acquire(timeout=60)
            rest = rest[1:]
        self._rest[(*history, rest[0])] = rest[1:]
        logits = np.zeros(self._size, np.float32)
        logits[rest[0]] = 100
        return logits
