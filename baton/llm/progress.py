"""The progress bar that `use_tqdm` asks for."""

from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

ProgressBar = bool | Callable[..., Any]  # or what makes one, given tqdm's arguments


def progress_bar(use_tqdm: ProgressBar, total: int) -> Any:
    make = use_tqdm if callable(use_tqdm) else tqdm
    return make(total=total, desc="Processed prompts", dynamic_ncols=True, miniters=0) if use_tqdm else None
