"""A model on its device, as the loader hands it to an engine."""

from typing import NamedTuple

from baton_engine.adapters.layout import AdapterLayout
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.scheduler.budget import StepLimits
from baton_engine.vision.tower import LazyTower
from baton_kernels.backend import Runner
from baton_wire.metadata import Fingerprint


class LoadedModel(NamedTuple):
    spec: ModelSpec
    runner: Runner
    fingerprint: Fingerprint
    limits: StepLimits
    adapter_layout: AdapterLayout | None = None  # set if LoRA is enabled
    num_adapter_slots: int = 0
    tower: LazyTower | None = None  # set if the model takes images
