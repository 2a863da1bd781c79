"""Fetches files from the Hugging Face hub, and says why one can't be had."""

import contextlib
import os
import re
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class FileMissing(FileNotFoundError):
    """The repository may well exist, but it or the cache lacks this file."""


def is_hub_name(source: object) -> bool:
    if not isinstance(source, str) or source.lower().endswith((".json", ".safetensors")):
        return False
    return not os.path.exists(source) and bool(_NAME.fullmatch(source))


@dataclass(frozen=True)
class Hub:
    """The options of `from_pretrained` that say where to look."""

    revision: str | None = None
    subfolder: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False

    def file(self, name: str, file: str) -> Path:
        """Downloaded, or from the cache."""
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(name, file, **asdict(self)))
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{name} is gated. Accept its terms on the Hugging Face hub, and {_LOG_IN}."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{name!r} is not a file or folder, and the Hugging Face hub shows no such model. "
                f"Check the name. If it is private, {_LOG_IN}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{name} has no revision {self.revision!r}.") from error
        except errors.RemoteEntryNotFoundError as error:
            raise FileMissing(f"{name} has no {file} on the hub.") from error
        except errors.HFValidationError as error:
            raise FileNotFoundError(f"{name!r} is not a file or folder. {error}") from error
        except Exception as error:  # which a dropped download raises depends on the HTTP library
            raise _explained(error, name, file) from error

    def either(self, name: str, file: str, other: str) -> Path:
        with contextlib.suppress(FileMissing):
            return self.file(name, file)
        try:
            return self.file(name, other)
        except FileMissing as error:
            raise FileMissing(f"{error} The same goes for {file}.") from error.__cause__


def _explained(error: Exception, name: str, file: str) -> OSError:
    """The hub's library blames the connection for every refusal, and keeps the real cause."""
    from huggingface_hub import errors

    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    said = " ".join(str(cause).split()) or type(cause).__name__
    if isinstance(cause, errors.DisabledRepoError):
        return PermissionError(f"{name} has been disabled on the Hugging Face hub. Use another.")
    if status == 429:
        return ConnectionError(
            f"The Hugging Face hub has had too many requests, and refuses {name}'s {file} (429). "
            f"Wait and try again, or for a higher limit, {_LOG_IN}."
        )
    if status == 403:  # which is also what a mirror may answer for a file that it lacks
        return FileMissing(
            f"The Hugging Face hub forbids access to {name}'s {file} (403). Check what your token "
            f"allows, and any mirror in HF_ENDPOINT. It said: {said}"
        )
    if status in (None, 404) and isinstance(error, errors.LocalEntryNotFoundError):
        return FileMissing(
            f"{name!r} is not a file or folder, and its {file} is not cached and can't be had "
            f"from the Hugging Face hub: {said}"
        )
    return ConnectionError(f"The download of {name}'s {file} has failed. Try again. Cause: {said}")


def header_dtypes(name: str) -> list[str]:
    """The dtypes in a repository's safetensors headers, the commonest first, if it can be read."""
    from huggingface_hub import get_safetensors_metadata

    try:
        counts = get_safetensors_metadata(name).parameter_count
    except Exception:  # offline, or with no such files; which error depends on the HTTP library
        return []
    return [dtype for dtype, _ in Counter(counts).most_common()]
