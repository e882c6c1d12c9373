"""The HTML report: one page that needs no other file, and runs no script."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from warpfit import __version__, plot
from warpfit.analysis.carriers import rest_on_few
from warpfit.analysis.modes import Mode
from warpfit.cli.result import FitResult
from warpfit.cli.single_cell import ProgramsResult
from warpfit.data.storage.files import replacing
from warpfit.plot._factors import draw_factors
from warpfit.runtime.warning import keeping_filters

_TOP_ENTRIES, _TOP_GENES = 8, 15
_MOST_COMPONENTS = 50
_DPI = 144


def _embedded_png(figure: Figure) -> dict[str, Any]:
    with keeping_filters(""):  # ignore warnings of letters that the font lacks
        figure.savefig(image := io.BytesIO(), format="png", dpi=_DPI)
    width, height = (figure.get_size_inches() * 100).round().astype(int)
    return {"png": base64.b64encode(image.getvalue()).decode(), "width": width, "height": height}


def _top_entries(mode: Mode, component: int) -> list[tuple[str, float, float]]:
    """Each entry's label, loading, and magnitude relative to the largest."""
    if component >= mode.loadings.shape[1]:
        return []
    values, entries = mode.loadings[:, component], mode.entries
    order = np.argsort(-abs(values), kind="stable")[:_TOP_ENTRIES]
    return [
        (str(entries[i]), values[i], abs(values[i] / values[order[0]])) for i in order if values[i]
    ]


def _number(value: Any) -> str:
    return "–" if value != value else f"{value:.4g}" if isinstance(value, float) else str(value)


def _of_fit(result: FitResult) -> dict[str, Any]:
    model, choice = result.model, result.choice
    count = max(mode.loadings.shape[1] for mode in result.modes)
    # Positions say little, so modes without labels are listed only if no mode has any.
    listed = [mode for mode in result.modes if mode.labels is not None] or result.modes
    about = result.components.drop(columns="component").to_dict("index")
    components = [
        {
            "about": about.get(k, {}),
            "tops": [(mode.title, _top_entries(mode, k)) for mode in listed],
        }
        for k in range(min(count, _MOST_COMPONENTS))
    ]
    return {
        "components": components,
        "count": count,
        "ranks": choice and choice.table.reset_index().to_dict("records"),
        "rank_picture": choice and _embedded_png(plot.rank_choice(choice)),
        "factors_picture": _embedded_png(draw_factors(model, result.modes)),
        "consensus_picture": hasattr(model, "stability") and _embedded_png(plot.consensus(model)),
        "convergence_picture": hasattr(model, "history") and _embedded_png(plot.convergence(model)),
    }


def _of_programs(result: ProgramsResult) -> dict[str, Any]:
    model, programs = result.model, result.components.to_dict("records")
    doubtful = rest_on_few(model.carriers.to_numpy(), len(model.usages))
    for program, name, is_doubtful in zip(programs, model.scores, doubtful, strict=True):
        top = model.scores[name][model.scores[name] > 0].nlargest(_TOP_GENES)
        program |= {"genes": (top / top.max()).items(), "is_doubtful": is_doubtful}
    groups = [(column.name, column) for column in result.groups] or [("main programme", None)]
    return {
        "programs": programs,
        "ranks": model.table.reset_index().to_dict("records"),
        "rank_picture": len(model.table) > 1 and _embedded_png(plot.rank_choice(model)),
        "consensus_picture": _embedded_png(plot.consensus(model)),
        "usage_pictures": [(name, _embedded_png(plot.usages(model, by))) for name, by in groups],
    }


def write_report(path: Path, result: FitResult) -> None:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["number"] = _number
    if isinstance(result, ProgramsResult):
        template, findings = "programs.html", _of_programs(result)
    else:
        template, findings = "fit.html", _of_fit(result)
    page = pages.get_template(template).render(result=result, version=__version__, **findings)
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))
