"""Puts an encoder's graph on a device. Text encoders and vision towers both start here."""

from baton_config.settings import StartupError
from baton_engine.settings import EngineSettings
from baton_kernels.backend import BackendError
from baton_kernels.build import build_encoder
from baton_kernels.encoder import Encoder, EncoderBlueprint
from baton_kernels.graph import Graph
from baton_kernels.weights import Dtype


def start_encoder(
    graph: Graph, dtype: Dtype, settings: EngineSettings, max_rows: int, max_sequences: int, advice: str
) -> Encoder:
    """`graph` must be encoded, and `settings` must name a back end. `advice` is for a lack of memory."""
    blueprint = EncoderBlueprint(
        graph=graph,
        dtype=dtype,
        max_rows=max_rows,
        max_sequences=max_sequences,
        folder=settings.cache_folder,
        threads=settings.threads,
        isa=None if settings.cpu_isa == "auto" else settings.cpu_isa,
        eager=settings.enforce_eager,
    )
    try:
        return build_encoder(settings.backend, blueprint)
    except BackendError as error:
        raise StartupError(str(error)) from None
    except (OSError, MemoryError) as error:
        raise StartupError(
            f"Cannot allocate the buffers for a step of {max_rows:,} rows: {error}. {advice}"
        ) from None
