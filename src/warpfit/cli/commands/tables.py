"""`train` and `predict`."""

import sys
from ast import literal_eval
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Argument, Option

import warpfit as wf
from warpfit.cli import options
from warpfit.runtime.warning import keeping_filters, warn

# The classifier and the regressor for each --model.
_MODELS = {
    "mlp": ("MLPClassifier", "MLPRegressor"),
    "mbp": ("MBPClassifier", "MBPRegressor"),
    "rbf": ("RBFClassifier", "RBFRegressor"),
    "svm": ("SVC", None),
}
_TASKS = {"auto": None, "classify": True, "regress": False}
_LEAST_ROWS = 10
_NOT_CSV = (".xlsx", ".parquet", ".npy", ".npz", ".safetensors", ".gz")
TableFile = Annotated[
    Path,
    Argument(
        help="A table with a header: .csv, .tsv, .txt, .xlsx or .parquet; or libsvm's text.",
        metavar="TABLE",
    ),
]


def _parse_settings(settings: list[str]) -> dict[str, Any]:
    found = {}
    for name, equals, text in (setting.partition("=") for setting in settings):
        if not equals:
            raise ValueError(f"--set must be like C=10, not {name!r}")
        try:
            found[name] = literal_eval(text)
        except (ValueError, SyntaxError):
            found[name] = text
    return found


def _score(y: Any, predicted: Any, fitted: Any) -> dict[str, float]:
    import numpy as np
    from sklearn.metrics import r2_score, root_mean_squared_error

    from warpfit.data.inputs.spelling import places_among

    if y.dtype.kind != "f":
        (codes, texts), classes = y.factorize(), fitted.estimator.classes_
        places = np.array(places_among(texts, classes.tolist(), are_codes=True))[codes]
        return {"accuracy": float(((places >= 0) & (classes[places] == predicted)).mean())}
    return {"r2": r2_score(y, predicted), "rmse": root_mean_squared_error(y, predicted)}


def _format_score(score: dict[str, float]) -> str:
    if "accuracy" in score:
        return f"accuracy {score['accuracy']:.2%}"
    return f"R² {score['r2']:.4f}, RMS error {score['rmse']:.4g}"


def train(
    table: TableFile,
    target: Annotated[str, Option(help="The column to predict.")],
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.")],
    model: Annotated[str, Option(help="mlp, mbp, rbf or svm.")] = "mlp",
    drop: Annotated[list[str] | None, Option(help="Columns to leave out: id,date.")] = None,
    as_text: Annotated[
        list[str] | None, Option("--text", help="Columns of codes, not quantities.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(help="Columns of quantities that look like row numbers or codes.")
    ] = None,
    task: Annotated[str, Option(help="auto, classify or regress.")] = "auto",
    test_size: Annotated[
        float, Option(min=0, max=0.9, help="The share of rows to score on.")
    ] = 0.2,
    settings: Annotated[
        list[str] | None, Option("--set", help="A parameter of the estimator, such as C=10.")
    ] = None,
    key: options.Key = None,
    sep: options.Sep = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    seed: options.Seed = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Learn to predict a column of TABLE. It scores on held-out rows, then learns from all."""
    import numpy as np
    from sklearn.base import clone

    from warpfit.cli.inputs import reading_options
    from warpfit.cli.outputs import check_model_destination, print_json, recording_warnings
    from warpfit.data.inputs.checks import one_of
    from warpfit.estimators.base.targets import stratified_holdout
    from warpfit.estimators.table import TableModel
    from warpfit.io.arrays import reading_table
    from warpfit.io.tables import columns

    reading = reading_options(locals())
    kinds = _MODELS[one_of(model, "--model", [*_MODELS])]
    classify, chosen = _TASKS[one_of(task, "--task", [*_TASKS])], _parse_settings(settings or [])
    check_model_destination(output, table)
    with recording_warnings() as warned:
        with reading_table(table, reading) as text:
            left_out, coded, kept = map(options.names_in, (drop, as_text, keep))
            x = columns.features(text, [target, *left_out], coded, kept)
            y = columns.target(text, target, classify)  # now that the decimal mark is known
        if y.isna().any():
            warn(f"{y.isna().sum()} rows are left out: their {target} is empty, NA or the like")
            x, y = x[y.notna()], y.dropna()
        if len(y) < _LEAST_ROWS:
            raise ValueError(f"{table} has {len(y)} rows with a {target}, but needs {_LEAST_ROWS}")
        is_numeric = y.dtype.kind == "f"
        if (kind := kinds[is_numeric]) is None:
            raise ValueError(
                f"svm predicts classes, but {target} holds quantities. Pass --task classify, or "
                "another --model"
            )
        if y.nunique() < 2:
            raise ValueError(f"{target} is {y.iloc[0]} in every row, which leaves nothing to learn")
        if not is_numeric and 2 * y.nunique() > len(y):
            raise ValueError(
                f"{target} has {y.nunique()} classes in {len(y)} rows, too many to learn"
            )
        estimator = getattr(wf, kind)(random_state=seed, device=device, verbose=-quiet)
        estimator.set_params(**chosen)
        began, strata = perf_counter(), np.zeros(len(y)) if is_numeric else y.factorize()[0]
        held, score = stratified_holdout(strata, test_size, np.random.default_rng(seed)), {}
        if held.sum() > 1:
            trial = TableModel.fitted(clone(estimator), x[~held], y[~held])
            with keeping_filters(""):  # ignore warnings of texts that only held-out rows have
                score = _score(y[held], trial.predict(x[held]), trial)
        fitted = TableModel.fitted(estimator, x, y)
        estimator.verbose, seconds = 0, perf_counter() - began
    wf.save(fitted, output)
    if as_json:
        fields = {"kind": kind, "target": target, "features": [*x], "rows": len(y)}
        fields["seconds"] = seconds
        if not is_numeric:
            fields["classes"] = estimator.classes_
        fields |= {"held_out_rows": held.sum(), **score, "warnings": warned, "files": [output]}
        print_json(fields)
    elif not quiet:
        what = "a number" if is_numeric else f"{y.nunique()} classes"
        print(
            f"{kind} for {target} ({what}) from {x.shape[1]} columns and {len(y)} rows, in "
            f"{seconds:.2f} s"
        )
        if score:
            print(f"held-out {_format_score(score)} on {held.sum()} rows")
        print(f"wrote {output}, fitted to all the rows")


def predict(
    model: Annotated[Path, Argument(help="A model from warpfit train.", metavar="MODEL")],
    table: TableFile,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A CSV file to write, in place of printing.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(help="Columns to copy to the output: id,date.")
    ] = None,
    key: options.Key = None,
    sep: options.Sep = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    device: options.Device = "auto",
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Predict for each row of TABLE. Columns are matched by name, and others are ignored."""
    import pandas as pd
    from sklearn.base import is_classifier

    from warpfit.cli.inputs import reading_options
    from warpfit.cli.outputs import print_json, recording_warnings
    from warpfit.data.storage.files import try_destination
    from warpfit.estimators.table import TableModel
    from warpfit.io import export
    from warpfit.io.arrays import reading_table
    from warpfit.io.tables import columns
    from warpfit.runtime.device import choose_device

    reading = reading_options(locals())
    if output is not None:
        try_destination(output, model, table)
        if output.suffix.lower() in _NOT_CSV:
            raise ValueError(f"predictions are written as CSV. Use -o {output.with_suffix('.csv')}")
    if not isinstance(fitted := wf.load(model), TableModel):
        raise ValueError(f"{model} holds a {type(fitted).__name__}, not a model from warpfit train")
    fitted.estimator.device = choose_device(device)
    with recording_warnings() as warned:
        with reading_table(table, reading, fitted.numeric) as text:
            x, y = columns.frame(text, fitted.numeric, [*fitted.categories]), None
            places = text.places(options.names_in(keep))
            result = pd.DataFrame(dict(enumerate(map(text.texts, places))), range(len(text)))
            result.columns = [text.header[i] for i in places]
            if text.has(fitted.target):
                try:
                    y = columns.target(text, fitted.target, is_classifier(fitted.estimator))
                except ValueError as error:
                    warn(f"there is no score, since {error}")
        predicted = fitted.predict(x)
    score = {}
    if y is not None and y.count() > 1:
        score = _score(y.dropna(), predicted[y.notna()], fitted)
    result.insert(len(places), "prediction", predicted, allow_duplicates=True)
    if output is not None:
        export.write_csv(output, result)
    if as_json:
        print_json({"predictions": predicted, **score, "warnings": warned})
    elif output is None:
        print(export.as_csv(result).replace("\r\n", "\n"), end="")
    if not (as_json or quiet):
        said = [f"{_format_score(score)} against {fitted.target}"] if score else []
        for line in said + [f"wrote {len(result)} predictions to {output}"] * bool(output):
            print(line, file=sys.stdout if output else sys.stderr)
