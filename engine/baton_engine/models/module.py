from dataclasses import dataclass, replace

from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import Tensors
from baton_kernels.weights import Weight


@dataclass(frozen=True)
class Module:
    """A part of a model, as the checkpoint names it, with the config that holds there."""

    config: Config
    tensors: Tensors
    prefix: str = ""
    index: int = 0  # of the layer that it is in

    def __getitem__(self, name: str | int) -> "Module":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def having(self, **values: object) -> "Module":
        """For a family whose config has other keys than the shared blocks read."""
        return replace(self, config=Config({**self.config.values, **values}))

    def layers(self) -> list["Module"]:
        return [
            replace(self["model.layers"][index], config=self.config.of_layer(index), index=index)
            for index in range(self.config.layers)
        ]

    def tensor(self, name: str, *shape: int) -> Weight:
        return self.tensors.weight(self.prefix + name, shape)

    def weight(self, *shape: int) -> Weight:
        return self.tensor("weight", *shape)

    def stack(self, name: str, count: int, *shape: int) -> list[Weight]:
        """The matrices or vectors that one tensor holds along its first axis."""
        whole, rows = self.tensor(name, count, *shape), shape[0]
        if len(shape) == 1:
            whole = whole.flattened()
        return [whole[at * rows : (at + 1) * rows] for at in range(count)]

    def ignore(self) -> None:
        """Says that no answer depends on the tensors here. Any other that nothing reads stops the start."""
        self.tensors.ignore(self.prefix)
