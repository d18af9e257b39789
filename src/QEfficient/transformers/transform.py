"""`QEfficient.transform`. A wrapper's module is transformed from the start, so it only checks."""

from typing import TypeVar

from QEfficient._errors import UsageError
from QEfficient._target import require_cloud
from QEfficient.transformers.models.modeling_auto import QEFFAutoModelForCausalLM

_Wrapper = TypeVar("_Wrapper", bound=QEFFAutoModelForCausalLM)


def transform(model: _Wrapper, form_factor: str = "cloud") -> _Wrapper:
    require_cloud(form_factor)
    if not isinstance(model, QEFFAutoModelForCausalLM):
        raise UsageError(
            f"transform takes a wrapper, not a {type(model).__name__}; "
            "pass QEFFAutoModelForCausalLM(model)"
        )
    return model
