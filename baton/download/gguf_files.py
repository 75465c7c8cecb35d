"""Downloads the GGUF model that a tag selects, once its header has shown that it can be served."""

import glob
import logging
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from baton.download import gguf_tags
from baton.download.hub import HubError, Repository
from baton_config.settings import StartupError
from baton_engine.checkpoint import derived_folder
from baton_engine.checkpoint.gguf import folder as gguf_folder
from baton_engine.loading import devices

log = logging.getLogger(__name__)

Check = Callable[[Path], object]

_MAX_ALTERNATIVES = 8  # each costs a header of some 10 MB


def fetch(repository: Repository, tag: str, check: Check) -> Path:
    """Return the model's first file. `check` gets a folder that has all but the tensors' values."""
    if (snapshot := repository.cached([])) is not None:
        found = gguf_tags.matching(repository.known_files(snapshot), tag)
        if len(found) == 1 and all((snapshot / part).is_file() for part in gguf_folder.parts(found[0])):
            towers = _tower_beside(found[0], repository.known_files(snapshot))
            if not all((snapshot / tower).is_file() for tower in towers):
                _try_download(Repository(repository.name, snapshot.name), towers)
            return snapshot / found[0]
    sizes = repository.files()
    if len(found := gguf_tags.matching(sizes, tag)) != 1:
        choices = ", ".join(gguf_tags.tag_of(name, sizes) for name in found) or gguf_tags.choices(sizes)
        advice = (
            f"After the colon, give one of: {choices}." if choices else "Leave out the colon and the tag."
        )
        raise StartupError(
            f"{repository.name} has {len(found) or 'no'} GGUF files that match {tag}. {advice}"
        )
    (name,) = found
    if refusal := _refusal(repository, name, sizes, check):
        if other := _alternative(repository, name, refusal, sizes, check):
            refusal += (
                f"\nThis file passes the same checks: {repository.name}:{gguf_tags.tag_of(other, sizes)} "
                f"({_size(other, sizes) / 1e9:,.1f} GB)."
            )
        raise StartupError(refusal)
    log.info("Downloading %s from %s", name, repository.name)
    wanted = [*gguf_folder.parts(name), *_tower_beside(name, sizes)]
    return repository.download(list(map(glob.escape, wanted))) / name


def _tower_beside(name: str, files: Iterable[str]) -> list[str]:
    """Return the best mmproj file, if any. The engine looks for it only in the model's own folder."""
    return gguf_folder.mmproj_files([file for file in files if Path(file).parent == Path(name).parent])[:1]


def _try_download(repository: Repository, towers: list[str]) -> None:
    try:
        repository.download(list(map(glob.escape, towers)))
    except HubError as error:
        log.warning("The model takes no images without %s. %s", towers[0], error)


def _size(name: str, sizes: Mapping[str, int]) -> int:
    return sum(sizes.get(part, 0) for part in gguf_folder.parts(name))


def _refusal(repository: Repository, name: str, sizes: Mapping[str, int], check: Check) -> str | None:
    """Check a model by its header alone, and return why it cannot be served."""
    from baton_engine.checkpoint.gguf import header  # only a first start imports the gguf package

    parts = gguf_folder.parts(name)
    if missing := [part for part in parts if part not in sizes]:
        return f"{name} comes in {len(parts)} parts, and {repository.name} lacks {missing[0]}."
    log.info("Reading the header of %s", name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            parsed = header.parse([header.File(p, sizes[p], partial(repository.read, p)) for p in parts])
            derived_folder.write(gguf_folder.translate(parsed), Path(folder))
            check(Path(folder))
        except HubError:
            raise
        except StartupError as error:
            return str(error).replace(folder, name)
    return None


def _alternative(
    repository: Repository, refused: str, refusal: str, sizes: Mapping[str, int], check: Check
) -> str | None:
    """Find the model of the nearest size that passes. Those that cannot fit in memory are tried last."""
    memory, wanted = devices.host_bytes(), _size(refused, sizes)
    others = {name: _size(name, sizes) for name in gguf_tags.models(sizes) if name != refused}
    nearest = sorted(others, key=lambda name: (others[name] > memory, abs(others[name] - wanted)))
    for name in nearest[:_MAX_ALTERNATIVES]:
        try:
            reason = _refusal(repository, name, sizes, check)
        except HubError:
            return None
        if reason is None:
            return name
        if reason == refusal:  # the cause is the model or a flag, and not the file
            return None
    return None
