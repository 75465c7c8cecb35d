"""Everything that the gateway knows about an embedder or a reranker, read once from its folder."""

from dataclasses import replace
from pathlib import Path

from baton_config.settings import StartupError
from baton_engine.pooling.settings import PoolingSettings
from baton_engine.pooling.spec import EncoderSpec
from baton_engine.pooling.task import TaskOptions
from baton_engine.settings import EngineSettings
from baton_gateway.errors import ApiError
from baton_gateway.pooling.processor import PoolingProcessor
from baton_gateway.pooling.text import PoolingTokenizer
from baton_gateway.settings import GatewaySettings


class PoolingModel:
    adapter = ""  # an encoder takes none

    def __init__(
        self,
        folder: Path,
        name: str,
        settings: GatewaySettings,
        source: EngineSettings,
        pooling: PoolingSettings,
    ) -> None:
        spec = EncoderSpec.read(folder, source, TaskOptions.of(pooling))
        self.names = tuple(dict.fromkeys(settings.served_model_name)) or (name,)
        self.name = self.names[0]
        self.is_reranker = spec.pipeline.is_cross_encoder
        self.settings = settings
        self.identity = spec.identity(folder)
        self.tokenizer = PoolingTokenizer(folder, spec.pipeline.text, settings.chat_template)
        self._defaults = pooling.pooler
        try:
            self._published = PoolingProcessor(spec, self.tokenizer, self._defaults)
        except ApiError as error:
            raise StartupError(f"--pooler-config: {error}") from None
        self._processors = {spec.max_length: self._published}

    def processor(self, max_length: int | None) -> PoolingProcessor:
        """Return the processor for workers with this `--max-model-len`, or else for the model's own limit."""
        if max_length is not None and max_length not in self._processors:
            spec = replace(self._published.spec, max_length=max_length)
            self._processors[max_length] = PoolingProcessor(spec, self.tokenizer, self._defaults)
        return self._published if max_length is None else self._processors[max_length]

    def system_fingerprint(self, worker_fingerprint: str | None) -> str:
        return self._published.system_fingerprint(worker_fingerprint, self.tokenizer.template)
