"""The HTML report: one page that needs no other file, and runs no script."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from warpfit import plot
from warpfit.analysis.carriers import rest_on_few
from warpfit.analysis.mode_kinds import are_features, grouping_of, scale_of
from warpfit.cli.report.findings import checks_of, described
from warpfit.cli.report.provenance import provenance_of
from warpfit.cli.result import FitResult, ragged_shape
from warpfit.cli.single_cell import ProgramsResult
from warpfit.data.inputs.shards import is_sharded
from warpfit.data.storage.files import replacing
from warpfit.decomposition.mode import Mode
from warpfit.decomposition.parafac2_model import Parafac2Model
from warpfit.plot._canvas import colour_of
from warpfit.plot._factors import draw_factors
from warpfit.plot._slices import can_draw, draw_residuals
from warpfit.runtime.warning import keeping_filters

_TOP_ENTRIES, _TOP_GENES = 8, 15
_MOST_COMPONENTS, _MOST_OUTLIERS, _FEW = 50, 20, 12
_DPI = 144


def _embedded_png(figure: Figure) -> dict[str, Any]:
    with keeping_filters(""):  # ignore warnings of letters that the font lacks
        figure.savefig(image := io.BytesIO(), format="png", dpi=_DPI)
    width, height = (figure.get_size_inches() * 100).round().astype(int)
    return {"png": base64.b64encode(image.getvalue()).decode(), "width": width, "height": height}


def _top_entries(mode: Mode, component: int) -> list[tuple[str, float, float]]:
    """Each entry's label, loading, and magnitude relative to the largest."""
    values, entries = mode.loadings[:, component], mode.entries
    order = np.argsort(-abs(values), kind="stable")[:_TOP_ENTRIES]
    return [
        (str(entries[i]), values[i], abs(values[i] / values[order[0]])) for i in order if values[i]
    ]


def _number(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return "–" if value != value else f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _percent(share: float) -> str:
    """With enough digits to tell it from 100."""
    return f"{100 * share:.{int(np.clip(1 - np.log10(max(abs(1 - share), 1e-9)) + 1, 3, 7))}g} %"


def _rank_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    spelt = table.rename(columns=lambda name: name.replace("held_", "held-").replace("_", " "))
    return [*spelt.reset_index().to_dict("records")]


def _components(result: FitResult, count: int) -> list[dict[str, Any]]:
    about = result.components.drop(columns="component")
    if hasattr(result.model, "weights"):
        about.insert(0, "variance", [*map(_percent, result.model.component_variance)])
    return [
        {
            "about": about.to_dict("index").get(k, {}),
            "words": [(m.title, described(m, k)) for m in result.modes if k < m.loadings.shape[1]],
            "colour": colour_of(k),
        }
        for k in range(min(count, _MOST_COMPONENTS))
    ]


def _lead(result: FitResult, missing: float) -> str:
    fields, model, table = result.fields, result.decomposition, result.diagnosis
    explained = table.attrs["explained_variance"]
    sizes = " × ".join(f"{size:,}" for size in model.shape)
    if all(model.mode_names):
        sizes += f" ({' × '.join(map(str, model.mode_names))})"
    if isinstance(model, Parafac2Model):
        sizes = ragged_shape(model)
    steps = [
        word
        for word, part in [("centred", model.center), ("scaled", model.scale)]
        if part is not None
    ]
    data = " and ".join(steps) + " " * bool(steps) + "data"
    kind = "Non-negative " * bool(model.nonnegative) + fields["kind"]
    found = f"{kind} of rank {fields['rank']} explains {_percent(explained)} of the {data}'s"
    found += " sum of squares"
    if "deviance" in fields:
        found = f"Poisson CP of rank {fields['rank']} has a deviance of "
        found += f"{_number(fields['deviance'])} over {table['observed'].sum():,} cells"
    holes = f", with {_percent(missing)} of the cells missing" * bool(missing)
    if table["rel_error"].isna().all():
        return f"The {data} is all zeros, so there is nothing to find. It is {sizes}{holes}."
    return f"{found}. The data is {sizes}{holes}."


def _residuals_picture(result: FitResult) -> Any:
    model, table, mode = result.decomposition, result.diagnosis, result.samples.number
    if is_sharded(getattr(result.data, "values", None)) or not can_draw(model, mode):
        return None
    worst = int(table["residual"].fillna(0).argmax())
    return _embedded_png(draw_residuals(model, result.data, result.mask, mode, worst))


def _of_fit(result: FitResult) -> dict[str, Any]:
    model, choice, table = result.model, result.choice, result.diagnosis
    count = max(mode.loadings.shape[1] for mode in result.modes)
    shape = result.decomposition.shape[isinstance(model, Parafac2Model) :]
    missing = 1 - table["observed"].sum() / math.prod(shape)
    # Curves have peaks, positions say little, and the figure has all of a short mode.
    listed = [
        m for m in result.modes if m.labels is not None and m.sizes is None and scale_of(m) is None
    ]
    listed = [
        m
        for m in listed
        if are_features(m) or (len(m.loadings) > _FEW and m.number != result.samples.number)
    ]
    flagged = table[table["outlier"]].drop(columns="outlier").nlargest(_MOST_OUTLIERS, "residual")
    # A coordinate that is named like one of the measures has a mark after its name.
    by = (name := grouping_of(result.samples)) and (f"{name}_" if f"{name}_" in table else name)
    return {
        "lead": _lead(result, missing),
        "checks": checks_of(result),
        "components": _components(result, count),
        "count": count,
        "missing": missing,
        "tops": [
            (
                m.title,
                {k: _top_entries(m, k) for k in range(min(m.loadings.shape[1], _MOST_COMPONENTS))},
            )
            for m in listed
        ],
        "outliers": flagged.reset_index(allow_duplicates=True).to_dict("records"),
        "ranks": choice and _rank_rows(choice.table),
        "rank_picture": choice and _embedded_png(plot.rank_choice(choice)),
        "factors_picture": _embedded_png(draw_factors(model, result.modes)),
        "core_picture": hasattr(model, "core") and _embedded_png(plot.core(model)),
        "consensus_picture": hasattr(model, "stability") and _embedded_png(plot.consensus(model)),
        "outliers_picture": _embedded_png(plot.outliers(table, by=by)),
        "residuals_picture": _residuals_picture(result),
        "halves_picture": result.halves and _embedded_png(plot.split_half(result.halves)),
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
        "ranks": _rank_rows(model.table),
        "rank_picture": len(model.table) > 1 and _embedded_png(plot.rank_choice(model)),
        "consensus_picture": _embedded_png(plot.consensus(model)),
        "usage_pictures": [(name, _embedded_png(plot.usages(model, by))) for name, by in groups],
    }


def write_report(path: Path, result: FitResult, given: dict[str, Any]) -> None:
    """`given` has the command's options, by name."""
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
    run = provenance_of(result, given)
    if template == "fit.html":
        ours = {"fit": "; ".join(result.summary), "missing cells": _percent(findings["missing"])}
        run["facts"] = ours | run["facts"]
    page = pages.get_template(template).render(result=result, **findings, **run)
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))
