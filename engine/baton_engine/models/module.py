from dataclasses import dataclass, replace

from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import Tensors
from baton_kernels.weights import Weight


@dataclass(frozen=True)
class Module:
    """A submodule of a checkpoint, like a `torch.nn.Module`: a prefix of tensor names, and its config."""

    config: Config
    tensors: Tensors
    prefix: str = ""
    index: int = 0  # the index of the enclosing layer

    def __getitem__(self, name: str | int) -> "Module":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def with_config(self, **values: object) -> "Module":
        """Override config values, for a family that names them otherwise than the shared blocks do."""
        return replace(self, config=Config({**self.config.values, **values}))

    def layers(self, name: str = "model.layers") -> list["Module"]:
        return [
            replace(self[name][index], config=self.config.for_layer(index), index=index)
            for index in range(self.config.layers)
        ]

    def tensor(self, name: str, *shape: int) -> Weight:
        return self.tensors.weight(self.prefix + name, shape)

    def weight(self, *shape: int) -> Weight:
        return self.tensor("weight", *shape)

    def stack(self, name: str, count: int, *shape: int) -> list[Weight]:
        """Split a stacked tensor along its first axis, into `count` matrices or vectors."""
        whole, rows = self.tensor(name, count, *shape), shape[0]
        if len(shape) == 1:
            whole = whole.flattened()
        return [whole[at * rows : (at + 1) * rows] for at in range(count)]

    def ignore(self) -> None:
        """Declare that no answer depends on this module's tensors. Any other unused tensor is an error."""
        self.tensors.ignore(self.prefix)
