"""What there is to agree on. This much is known to all."""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from sparring.tables.table import Ints

Deal = tuple[int, ...]  # one option for each issue, as indices into `Agenda.options`
_OPTION = re.compile(r"\b([^\W\d_]+)(\d+)\b")


class Agenda:
    """Made from the number of options of each issue.

    Attributes:
        options: Every option's name, as in A1, issue by issue.
        spans: Each issue's indices into `options`.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.options = [f"{issue}{number + 1}" for issue, size in sizes.items() for number in range(size)]
        ends = pairwise(accumulate(sizes.values(), initial=0))
        self.spans = {issue: range(*pair) for issue, pair in zip(sizes, ends, strict=True)}
        self.middle: Deal = tuple(span[(len(span) - 1) // 2] for span in self.spans.values())

    @cached_property
    def deals(self) -> Ints:
        """[deals, issues]"""
        return np.stack(np.meshgrid(*self.spans.values(), indexing="ij"), axis=-1).reshape(-1, len(self.spans))

    def write(self, deal: Deal) -> str:
        return ", ".join(self.options[option] for option in deal)

    def read(self, text: str) -> Deal | None:
        """The first option that the text names for each issue. None if one is lacking, or does not exist."""
        named = {issue.casefold(): number for issue, number in reversed(_OPTION.findall(text))}
        wanted = [issue + named.get(issue.casefold(), "") for issue in self.spans]
        return tuple(map(self.options.index, wanted)) if set(wanted) <= set(self.options) else None
