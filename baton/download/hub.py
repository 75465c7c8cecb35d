"""Downloads from the Hugging Face hub, into its usual cache."""

import contextlib
import fcntl
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_token,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # public, but not in an __all__
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from baton_config.model_files import read_object
from baton_config.settings import StartupError


class HubError(StartupError):
    """The hub did not deliver a file, which says nothing about the file."""


def _listing_of(snapshot: Path) -> Path:
    """Return where newer versions of the hub's client keep a commit's list of files."""
    return snapshot.parents[1] / "trees" / f"{snapshot.name}.json"


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None

    def cached(self, patterns: Sequence[str]) -> Path | None:
        """Find the cached snapshot, offline. Return None if it is known to lack a file that matches."""
        with contextlib.suppress(OSError, ValueError):
            return Path(
                snapshot_download(
                    self.name, revision=self.revision, allow_patterns=list(patterns), local_files_only=True
                )
            )
        return None

    def has_looked_up(self, snapshot: Path, names: Sequence[str]) -> bool:
        """Whether the hub was asked for these files, so that one which the snapshot lacks does not exist."""
        listed = _listing_of(snapshot).is_file()
        known = all(try_to_load_from_cache(self.name, name, revision=self.revision) for name in names)
        return listed or known or constants.HF_HUB_OFFLINE

    def known_files(self, snapshot: Path) -> set[str]:
        """List a snapshot's files, offline, with those that the hub listed but that were not downloaded."""
        names = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*")}
        with contextlib.suppress(StartupError):
            names.update(read_object(_listing_of(snapshot)).get("files", ()))
        return names

    def files(self) -> dict[str, int]:
        """Ask the hub for the name and the size of each file."""
        with self._as_startup_errors():
            listed = HfApi().list_repo_tree(self.name, recursive=True, revision=self.revision)
            return {entry.path: entry.size for entry in listed if isinstance(entry, RepoFile)}

    def read(self, name: str, start: int, size: int) -> bytes:
        """Read a range of a file. If a mirror answers with the whole file, hang up after the range."""
        headers = build_hf_headers() | {
            "Range": f"bytes={start}-{start + size - 1}",
            "Accept-Encoding": "identity",
        }
        with self._as_startup_errors():
            url, data = hf_hub_url(self.name, name, revision=self.revision), bytearray()
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
                hf_raise_for_status(response)
                position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
                for chunk in response.iter_bytes():
                    data += chunk[max(0, start - position) :]
                    position += len(chunk)
                    if len(data) > size:
                        break
            return bytes(data[:size])

    def download(self, patterns: Sequence[str]) -> Path:
        with self._as_startup_errors(), contextlib.ExitStack() as restore:
            self._remove_stale_partials()
            if threading.current_thread() is threading.main_thread():  # no other may set a signal's handler
                previous = signal.signal(signal.SIGTERM, self._exit_on_signal)
                restore.callback(signal.signal, signal.SIGTERM, previous)
            revision = self._commit_of(patterns[0])
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=list(patterns)))

    def _commit_of(self, name: str) -> str | None:
        """Resolve the revision by fetching one file. A mirror may map a branch to a commit it cannot list."""
        if not REGEX_COMMIT_HASH.fullmatch(self.revision or ""):
            with contextlib.suppress(errors.EntryNotFoundError):
                path = Path(hf_hub_download(self.name, name, revision=self.revision))
                return path.parents[name.count("/")].name
        return self.revision

    def _in_cache(self, *above: str) -> Path:
        return Path(constants.HF_HUB_CACHE, *above, repo_folder_name(repo_id=self.name, repo_type="model"))

    def _partial_files(self) -> list[Path]:
        """List unfinished downloads. The hub's client never resumes one, and leaves it behind if killed."""
        return list(self._in_cache().glob("blobs/*.incomplete"))

    def _exit_on_signal(self, number: int, _: object) -> None:
        """Remove this process's partial files and exit. An exception would wait for the download threads."""
        for path in self._partial_files():
            for descriptor in Path("/dev/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.path.samestat(path.stat(), os.fstat(int(descriptor.name))):
                        path.unlink()
        os._exit(128 + number)

    def _remove_stale_partials(self) -> None:
        """Remove the partial files of killed processes. A live download holds its blob's lock."""
        for path in self._partial_files():
            lock = self._in_cache(".locks") / f"{path.name.partition('.')[0]}.lock"
            with contextlib.suppress(OSError), contextlib.ExitStack() as held:
                if lock.exists():
                    fcntl.flock(held.enter_context(lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()

    @contextlib.contextmanager
    def _as_startup_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the network, the disk and the hub's transfer library share no base class
            raise HubError(self._explain(error)) from None

    def _explain(self, error: Exception) -> str:
        answer = next((e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError)), None)
        # With a good token, a private or gated model gets a 404 or a 403.
        if answer and answer.response.status_code == HTTPStatus.UNAUTHORIZED and get_token():
            reason = answer.response.headers.get("X-Error-Message") or answer.server_message or "Unauthorized"
            return (
                f"The hub refused your token for {self.name}: {reason.rstrip('.')}. Set HF_TOKEN to a new "
                "one, or run `hf auth login`. For a public model, unset it and run `hf auth logout`."
            )
        match error:
            case errors.GatedRepoError():
                return (
                    f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                    "then set HF_TOKEN to a token of that account."
                )
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    f"{self.name} is neither a folder nor a model on the hub. Check the spelling, "
                    "or set HF_TOKEN if the model is private."
                )
            case errors.RevisionNotFoundError():
                return (
                    f"{self.name} has no revision {self.revision!r}. "
                    "Give --revision a branch, a tag or a commit."
                )
        cause = (answer and answer.server_message) or str(error.__cause__ or error).strip().partition("\n")[0]
        return (
            f"Cannot download {self.name}: {cause}\nCheck the name, the network and the free disk space, "
            "or give a folder that holds the model."
        )
