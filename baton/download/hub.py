"""Downloads from the Hugging Face hub, into its previous cache."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from baton_config.settings import StartupError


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
        listed = (snapshot.parents[1] / "trees" / f"{snapshot.name}.json").is_file()
        known = all(try_to_load_from_cache(self.name, name, revision=self.revision) for name in names)
        return listed or known or constants.HF_HUB_OFFLINE

    def files(self) -> list[str]:
        with self._as_startup_errors():
            return HfApi().list_repo_files(self.name, revision=self.revision)

    def download(self, patterns: Sequence[str]) -> Path:
        with self._as_startup_errors():
            self._remove_stale_partials()
            previous = signal.signal(signal.SIGTERM, self._exit_on_signal)
            try:
                revision = self._commit_of(patterns[0])
                return Path(snapshot_download(self.name, revision=revision, allow_patterns=list(patterns)))
            finally:
                signal.signal(signal.SIGTERM, previous)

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
        except errors.GatedRepoError:
            raise StartupError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then set HF_TOKEN to a token of that account."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise StartupError(
                f"{self.name} is neither a folder nor a model on the hub. Check the spelling, "
                "or set HF_TOKEN if the model is private."
            ) from None
        except errors.RevisionNotFoundError:
            raise StartupError(
                f"{self.name} has no revision {self.revision!r}. Give --revision a branch, a tag or a commit."
            ) from None
        except Exception as error:  # the network, the disk and the hub's transfer library share no base class
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise StartupError(
                f"Cannot download {self.name}: {cause}\nCheck the name, the network and the free disk space, "
                "or give a folder that holds the model."
            ) from None
