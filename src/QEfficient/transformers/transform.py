"""`QEfficient.transform`. A wrapper's module is transformed from the start, so it only checks."""

from typing import TypeVar

from QEfficient._errors import NotOfferedError, UsageError
from QEfficient.transformers.models.modeling_auto import QEFFAutoModelForCausalLM

Wrapper = TypeVar("Wrapper", bound=QEFFAutoModelForCausalLM)


def transform(model: Wrapper, form_factor: str = "cloud") -> Wrapper:
    require_cloud(form_factor)
    if not isinstance(model, QEFFAutoModelForCausalLM):
        raise UsageError(
            f"transform takes a wrapper, not a {type(model).__name__}; "
            "pass QEFFAutoModelForCausalLM(model)"
        )
    return model


def require_cloud(form_factor: str) -> None:
    if form_factor != "cloud":
        raise NotOfferedError(f"form_factor={form_factor!r} is not supported; use 'cloud'")
