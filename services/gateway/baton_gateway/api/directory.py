"""Finds the deployment that a request's `model` names."""

from collections import Counter
from collections.abc import Iterator, Sequence

from baton_config.settings import StartupError
from baton_gateway.deployment import Deployment, EncoderDeployment, GeneratorDeployment, Task
from baton_gateway.errors import invalid, quoted, unknown_model_error

_KINDS = {"generate": "a language model", "embed": "an embedder", "rerank": "a reranker"}


class Directory:
    def __init__(self, deployments: Sequence[Deployment]) -> None:
        self._deployments = deployments
        self._by_own_name = {name: each for each in deployments for name in each.model.names}
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise StartupError(f"Two models are named {repeated[0]}. Give each its own --served-model-name.")

    def __iter__(self) -> Iterator[Deployment]:
        return iter(self._deployments)

    @property
    def names(self) -> list[str]:
        return [name for each in self for name in each.names]

    def owner(self, name: str) -> Deployment | None:
        """Return the deployment that has a model or an adapter of this name."""
        return self._by_own_name.get(name) or next((each for each in self if name in each.names), None)

    def find(self, name: str | None, *tasks: Task) -> Deployment:
        """Return the deployment of this name. Without a name, take the first for the earliest of `tasks`."""
        able = [each for task in tasks for each in self if each.task == task] if tasks else list(self)
        found = self.owner(name) if name else next(iter(able), self._deployments[0])
        if found is None:
            raise unknown_model_error(name or "", self.names)
        if found not in able:
            way_out = (
                f"Use {able[0].names[0]!r}" if able else f"Add {_KINDS[tasks[0]]} to the server's models"
            )
            problem = f"{quoted(name or found.model.name)} is {_KINDS[found.task]}, so it cannot {tasks[0]}"
            raise invalid("model", f"{problem}. {way_out}.", "unsupported_model")
        return found

    def generator(self, name: str | None) -> GeneratorDeployment:
        found = self.find(name, "generate")
        assert isinstance(found, GeneratorDeployment)
        return found

    def encoder(self, name: str | None, tasks: Sequence[Task]) -> EncoderDeployment:
        found = self.find(name, *tasks)
        assert isinstance(found, EncoderDeployment)
        return found

    async def learn_names(self, name: str | None) -> None:
        """Wait for the workers that may hold an adapter of an unknown name, if this gateway is new."""
        for each in self if name and not self.owner(name) else ():
            if isinstance(each, GeneratorDeployment) and each.versions.choice.may_learn_names:
                await each.dispatcher.wait_for_capacity()
