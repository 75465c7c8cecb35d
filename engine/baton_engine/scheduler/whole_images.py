"""Fits a step's chunks to a model in which an image's tokens attend to each other, as Gemma's do.

Their KV depends on the image's later tokens, so no chunk may end inside an image. One may begin there, since
a block's hash covers the whole image.
"""

from collections.abc import Mapping

from baton_engine.scheduler.budget import Demand, StepLimits, share_budget
from baton_engine.tokens import Prompt


class WholeImageBudget:
    """Shares the budget as usual. An image that is larger than its share gets every second step."""

    def __init__(self) -> None:
        self._has_favoured_image = False  # in the last step that it planned

    def share(
        self, demands: list[Demand], prompts: Mapping[int, Prompt], limits: StepLimits
    ) -> dict[int, int]:
        """Return where each slot's chunk ends. `prompts` has each slot's."""
        ends, cut_off = _share(demands, prompts, limits)
        self._has_favoured_image = bool(cut_off) and not (ends and self._has_favoured_image)
        if not self._has_favoured_image:
            return ends
        favoured = min(cut_off, key=lambda demand: demand.last_step)
        left = StepLimits(
            limits.max_sequences - 1,
            limits.max_tokens - favoured.num_tokens,
            limits.max_outputs - favoured.num_outputs,
        )
        others = [demand for demand in demands if demand.slot != favoured.slot]
        has_room = others and min(left.max_sequences, left.max_tokens, left.max_outputs) > 0
        return (_share(others, prompts, left)[0] if has_room else {}) | {favoured.slot: favoured.end}


def _share(
    demands: list[Demand], prompts: Mapping[int, Prompt], limits: StepLimits
) -> tuple[dict[int, int], list[Demand]]:
    """End each chunk before the image that it would cut. Also return the images that so get no token."""
    ends, cut_off = share_budget(demands, limits), []
    for demand in demands:
        if image := prompts[demand.slot].image_cut_at(ends.get(demand.slot, 0)):
            if image.start > demand.start:
                ends[demand.slot] = image.start
            else:
                del ends[demand.slot]
                cut_off.append(demand._replace(end=image.end))
    return ends, cut_off
