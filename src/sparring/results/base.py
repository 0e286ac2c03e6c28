"""The base of every result. A subclass gives its `_rows` and `_charts`, and may choose its `_facts` and `_notes`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import pyarrow as pa

from sparring.core.errors import SparringError, extras_explained, unknown
from sparring.results import text
from sparring.results.charts import Chart
from sparring.stats import Figure

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.figure
    import pandas

Rows: TypeAlias = Sequence[Mapping[str, Any]] | pa.Table


class Result:
    """What a command returns. It shows as a table in a notebook, and has `to_pandas()` and `plot()`."""

    def __init_subclass__(cls) -> None:
        # `@dataclass` writes a repr of every field, unless the class itself has one.
        nearest = next(base for base in cls.__mro__ if issubclass(base, Result) and "__repr__" in vars(base))
        cls.__repr__ = nearest.__repr__  # type: ignore[method-assign]

    def to_pandas(self) -> "pandas.DataFrame":
        """Its figures as a tidy data frame. Needs the extra `plots`."""
        with extras_explained():
            import pandas

        rows = self._rows()
        return rows.to_pandas() if isinstance(rows, pa.Table) else pandas.DataFrame(rows)

    @overload
    def plot(self, chart: str | None = None) -> "matplotlib.figure.Figure": ...

    @overload
    def plot(self, chart: str | None = None, *, ax: "matplotlib.axes.Axes") -> "matplotlib.axes.Axes": ...

    def plot(self, chart: str | None = None, *, ax: Any = None) -> Any:
        """Draw it, and return the Matplotlib figure. Needs the extra `plots`.

        Args:
            chart: Which of its charts to draw, if not the first.
            ax: Axes of your own to draw on. They are returned in place of their figure, which a notebook shows anyway.
        """
        charts = self._charts()
        if not charts:
            raise SparringError(f"This {type(self).__name__} has nothing to draw. to_pandas() gives what it holds.")
        if chart is not None and not isinstance(chart, str):
            raise SparringError(f"plot() takes a chart's name, not {type(chart).__name__}. For axes: plot(ax=...).")
        if chart is not None and chart not in charts:
            raise unknown("chart", chart, charts)
        with extras_explained():
            from sparring.results import drawing

        chosen = charts[chart or next(iter(charts))]
        return drawing.figure_of(chosen) if ax is None else drawing.draw(chosen, ax)

    def __repr__(self) -> str:
        return text.line(type(self).__name__, self._facts())

    def _repr_html_(self) -> str:
        rows = self._rows()
        first = rows[: text.SHOWN_ROWS]
        first = first.to_pylist() if isinstance(first, pa.Table) else first
        return text.notebook_view(repr(self), first, len(rows), self._notes())

    def _rows(self) -> Rows:
        """One row for each thing that was measured, with one plain value in each column."""
        return [self._facts()]

    def _charts(self) -> Mapping[str, Chart]:
        """By the name that `plot` takes. The first is the default."""
        return {}

    def _facts(self) -> Mapping[str, Any]:
        """What the repr says: by default, a dataclass's fields that hold one value."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}  # type: ignore[arg-type]
        return {name: value for name, value in values.items() if isinstance(value, str | int | float | Path | Figure)}

    def _notes(self) -> Sequence[str]:
        """The sentences under its table in a notebook."""
        return getattr(self, "notes", ())


def columns_of(figure: Figure | None, name: str) -> dict[str, float | None]:
    """A figure as the columns NAME, NAME_low and NAME_high."""
    values = (figure.mean, figure.low, figure.high) if figure else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
