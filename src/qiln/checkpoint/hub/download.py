"""The calls that reach the Hugging Face hub, with its failures put into a line each."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    validate_repo_id,
)

from qiln.checkpoint.hub.settings import Hub
from qiln.errors import CheckpointError, QilnError, StorageError
from qiln.progress import notice, still
from qiln.store.disk import UNWRITABLE
from qiln.wording import first_line

LISTING_TIMEOUT_SECONDS = 30
PARALLEL_DOWNLOADS = 4
_PASSING_FAULTS = (429, 500, 502, 503, 504)
_TOKEN_ADVICE = "give a token that has access (--token, HF_TOKEN or `hf auth login`)"


def list_files(name: str, hub: Hub) -> tuple[str, list[str]]:
    """The commit that the revision stands for, and the names of its files."""
    with _explained(name, hub):
        validate_repo_id(name)
        revision = quote(hub.revision or "main", safe="")
        # The request of `model_info`, which does not retry. Without a network, this fails at once.
        response = http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/models/{name}/revision/{revision}",
            headers=build_hf_headers(token=hub.token),
            timeout=LISTING_TIMEOUT_SECONDS,
            retry_on_status_codes=_PASSING_FAULTS,
            retry_on_exceptions=(),
        )
        hf_raise_for_status(response)
        info = response.json()
        commit, files = info.get("sha"), [file["rfilename"] for file in info.get("siblings") or ()]
    if not (isinstance(commit, str) and commit.isalnum()):
        raise CheckpointError(f"the hub named no commit for {name}; check HF_ENDPOINT")
    return commit, files


def download_file(name: str, revision: str, file: str, hub: Hub) -> None:
    """Given a branch or tag, the client also records which commit that stands for."""
    with _explained(name, hub):
        huggingface_hub.hf_hub_download(
            name, file, revision=revision, token=hub.token, cache_dir=hub.downloads()
        )


def download_files(name: str, commit: str, files: Sequence[str], hub: Hub) -> None:
    download = partial(download_file, name, commit, hub=hub)
    weights = [file for file in files if file.endswith((".safetensors", ".gguf"))]
    if weights:
        notice(f"downloading {name}")
    pool = ThreadPoolExecutor(PARALLEL_DOWNLOADS)
    try:
        list(pool.map(download, (file for file in files if file not in weights)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    # After Ctrl-C, the process would wait for a pool's thread to finish.
    for number, file in enumerate(weights, 1):
        with still(f"downloading {file} ({number} of {len(weights)})"):
            download(file)


@contextmanager
def _explained(name: str, hub: Hub) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's HTTP library, and so its errors, vary by release
        raise _explanation(error, name, hub) from error


def _explanation(error: Exception, name: str, hub: Hub) -> QilnError:
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(
            f"{name} is gated: accept its terms on its hub page, then {_TOKEN_ADVICE}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(
            f"{name} has no revision {hub.revision or 'main'!r} on the hub; "
            f"choose one that it has, or fetch its newest files with `hf download {name}`"
        )
    if isinstance(error, errors.HFValidationError):
        return CheckpointError(f"{name!r} is neither a local folder nor a valid hub id")
    if isinstance(error, OSError) and error.errno in UNWRITABLE:
        return StorageError(
            f"cannot download {name} into {hub.downloads()}: {error.strerror}; "
            "free some space, or choose another folder with --cache-dir"
        )
    cause = error.__cause__ or error
    status = getattr(getattr(error, "response", getattr(cause, "response", None)), "status_code", 0)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return CheckpointError(
            f"{name} is neither a local folder nor a model that the hub offers; "
            f"check the spelling, or if it is private, {_TOKEN_ADVICE}"
        )
    if status:
        return CheckpointError(f"the hub answered HTTP {status} for {name}; try again later")
    reason = first_line(cause)
    if hub.token:  # a malformed token is quoted in the complaint about its header
        reason = reason.replace(hub.token.strip(), "***")
    return CheckpointError(
        f"cannot reach the hub to fetch {name} ({reason}); "
        "check the network, or give a local folder"
    )
