"""The report of a comparison."""

import json

from sparring.report import plots
from sparring.report.template import write_page
from sparring.runs.comparison import Comparison, Grid
from sparring.runs.summary import Compared


def write_comparison(folder: Comparison, grid: Grid, compared: Compared) -> None:
    first, *others = compared.variants
    charts = {compared.metric: plots.bands({variant.name: variant.curve for variant in compared.variants})}
    if others:
        gaps = {
            variant.name: {u: point.minus(first.curve[u]) for u, point in variant.curve.items() if u in first.curve}
            for variant in compared.variants
        }
        charts["Difference from the first variant, paired by seed"] = plots.bands(gaps)
    write_page(
        folder,
        "comparison.html",
        compared=compared,
        charts=charts,
        grid_text=json.dumps({"recipe": grid.recipe, "settings": grid.settings}, indent=2, ensure_ascii=False),
    )
