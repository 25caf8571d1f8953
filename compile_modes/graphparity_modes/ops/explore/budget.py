"""Which larger sizes an exploration can afford. It counts elements and lines, and never seconds."""

from collections.abc import Callable

import numpy as np

from graphparity.stats import constants
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.explore import shapes
from graphparity_modes.ops.explore.given import Given
from graphparity_modes.watch.lines import TooCostly


class Budget:
    def __init__(
        self, given: Given, lines: int, reference_lines: int, largest_in: Callable[[Arguments], int]
    ) -> None:
        """The lines are those of each side's call. `largest_in` gives the reference's largest tensor."""
        self._given, self._own_lines, self._largest_in = given, lines, largest_in
        self.most_lines = max(constants.DERIVED_GROWTH * max(lines, reference_lines), constants.DERIVED_LINES)
        self._own_elements = max(given.uses.largest, shapes.elements_at(given, 1, 1))
        self._most_elements = max(2 * self._own_elements, constants.DERIVED_ELEMENTS)
        self._elements = self._added_lines = 0
        self._lines_per_unit: dict[int, float] = {}  # what one more of each size costs

    def allows(self, start: Given, size: int, new: int) -> bool:
        """A large size is approached in steps, since the reference may need its square."""
        if new <= size:
            return True
        elements = shapes.elements_at(start, size, new)
        lines = self._lines_per_unit.get(size, 0) * (new - size)
        if self._elements + elements > self._most_elements + self._own_elements * constants.DERIVED_INPUTS:
            return False
        if elements > self._most_elements or self._added_lines + lines > self.most_lines:
            return False
        try:
            reached, largest = size, self._largest_in(start.arguments) if 4 * size < new else 0
            while reached * 4 < new:
                reached, before = reached * 4, largest
                largest = self._largest_in(shapes.selected(start, size, [n % size for n in range(reached)]))
                if largest * min(4, new / reached) ** (np.log2(largest / before) / 2) > self._most_elements:
                    return False
        except TooCostly:
            return False
        self._elements += elements
        return True

    def learn(self, size: int, new: int, lines: int) -> None:
        """The least that one more costs: the added lines may be those of a whole tile that was just begun."""
        if new > size:
            self._added_lines += (added := max(0, lines - self._own_lines))
            tile = max((each for each in self._given.constants if size <= each < new), default=0)
            self._lines_per_unit[size] = added / (new - size + tile)
