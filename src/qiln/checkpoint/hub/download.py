"""The calls that reach the Hugging Face hub, with its failures put into a line each."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import huggingface_hub
from huggingface_hub import errors

from qiln.checkpoint.hub.settings import Hub
from qiln.errors import CheckpointError, QilnError, StorageError
from qiln.progress import notice
from qiln.store.disk import UNWRITABLE
from qiln.wording import first_line

LISTING_TIMEOUT_SECONDS = 30
PARALLEL_DOWNLOADS = 4
_TOKEN_ADVICE = "give a token that has access (--token, HF_TOKEN or `hf auth login`)"


def list_files(name: str, hub: Hub) -> tuple[str, list[str]]:
    """The commit that the revision stands for, and the names of its files."""
    with _explained(name, hub):
        info = huggingface_hub.HfApi().model_info(
            name, revision=hub.revision, token=hub.token, timeout=LISTING_TIMEOUT_SECONDS
        )
    if not (info.sha or "").isalnum():
        raise CheckpointError(f"the hub named no commit for {name}; check HF_ENDPOINT")
    return str(info.sha), [file.rfilename for file in info.siblings or ()]


def download_files(name: str, commit: str, files: Sequence[str], hub: Hub) -> None:
    def download(file: str) -> None:
        with _explained(name, hub):
            huggingface_hub.hf_hub_download(
                name, file, revision=commit, token=hub.token, cache_dir=hub.downloads()
            )

    weights = [file for file in files if file.endswith(".safetensors")]
    if weights:
        notice(f"downloading {name}")
    pool = ThreadPoolExecutor(PARALLEL_DOWNLOADS)
    try:
        list(pool.map(download, (file for file in files if file not in weights)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    for file in weights:  # after Ctrl-C, the process would wait for a pool's thread to finish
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
        return CheckpointError(f"{name} has no revision {hub.revision or 'main'!r} on the hub")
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
