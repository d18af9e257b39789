"""A loaded fixed-shape program: named tensors in, named tensors out, and KV retained inside."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from qiln.errors import EngineError
from qiln.targets.fixed.signature import Array, Signature


class Session(ABC):
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._active = True
        self._closed = False
        self._process = os.getpid()

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Collection[str] = ("logits",),
        sized: Mapping[str, Array] | None = None,
    ) -> dict[str, Array]:
        """A `past_*` input that is left out keeps its state; one that is given replaces it.

        `sized` holds a caller's output buffers, whose shapes must fit the run as well.
        """
        self.require_active()
        specialisation, arrays = self.signature.accept(inputs, outputs, sized or {})
        return self._run(specialisation, arrays, outputs)

    def activate(self) -> None:
        self._require_open()
        self._active = True

    def deactivate(self) -> None:
        self._active = False

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._release()

    def require_active(self) -> None:
        self._require_open()
        if not self._active:
            raise EngineError("the session is not active; call activate() first")

    def _require_open(self) -> None:
        if self._closed:
            raise EngineError("the session is closed; open the package again")
        if os.getpid() != self._process:
            raise EngineError("a session does not survive a fork; open the package in this process")

    @abstractmethod
    def _run(
        self, specialisation: int, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> dict[str, Array]:
        """Runs checked inputs. The caller owns the arrays that come back."""

    def clear_slot(self, slot: int) -> None:  # noqa: B027
        """Removes NaN from a slot. Only a program that reads hidden positions needs to."""

    @abstractmethod
    def _release(self) -> None: ...


class View(Session):
    """Another signature over a session, whose state and activation it shares."""

    def __init__(self, inner: Session, signature: Signature) -> None:
        super().__init__(signature)
        self.inner = inner

    def activate(self) -> None:
        self.inner.activate()

    def deactivate(self) -> None:
        self.inner.deactivate()

    def require_active(self) -> None:
        self.inner.require_active()

    def clear_slot(self, slot: int) -> None:
        self.inner.clear_slot(slot)

    def _release(self) -> None:
        self.inner.close()
