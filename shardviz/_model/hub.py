"""Fetches files from the Hugging Face hub, and says why one can't be had."""

import contextlib
import os
import re
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_LOG_IN = "log in with `hf auth login`, or pass token="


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
        except errors.GatedRepoError:
            raise PermissionError(
                f"{name} is gated. Accept its terms on the Hugging Face hub, and {_LOG_IN}."
            ) from None
        except errors.RepositoryNotFoundError:
            raise FileNotFoundError(
                f"{name!r} is not a file or folder, and the Hugging Face hub shows no such model. "
                f"Check the name. If it is private, {_LOG_IN}."
            ) from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"{name} has no revision {self.revision!r}.") from None
        except errors.RemoteEntryNotFoundError:
            raise FileMissing(f"{name} has no {file} on the hub.") from None
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            reason = str(error).strip().partition("\n")[0]
            # This is also what comes of a mirror that answers 403 for a file that it lacks.
            is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
            raise (FileMissing if is_uncached else FileNotFoundError)(
                f"{name!r} is not a file or folder, and its {file} is not cached and can't be had "
                f"from the Hugging Face hub: {reason}"
            ) from None

    def either(self, name: str, file: str, other: str) -> Path:
        with contextlib.suppress(FileMissing):
            return self.file(name, file)
        try:
            return self.file(name, other)
        except FileMissing as error:
            raise FileMissing(f"{error} Nor is {file} to be had.") from None


def header_dtypes(name: str) -> list[str]:
    """Those in a repository's safetensors headers, the commonest first, if they can be had."""
    from huggingface_hub import get_safetensors_metadata

    try:
        counts = get_safetensors_metadata(name).parameter_count
    except Exception:  # offline, or with no such files; which error depends on the HTTP library
        return []
    return [dtype for dtype, _ in Counter(counts).most_common()]
