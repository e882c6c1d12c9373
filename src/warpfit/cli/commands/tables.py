"""`train` and `predict`."""

import sys
from ast import literal_eval
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Argument, Option

import warpfit as wf
from warpfit.cli import options
from warpfit.runtime.warning import warn

# The classifier and the regressor for each --model.
_MODELS = {
    "mlp": ("MLPClassifier", "MLPRegressor"),
    "mbp": ("MBPClassifier", "MBPRegressor"),
    "rbf": ("RBFClassifier", "RBFRegressor"),
    "svm": ("SVC", "SVR"),
}
_TASKS = {"auto": None, "classify": True, "regress": False}
_LEAST_ROWS = 10
_TEST_SIZE = 0.2
_NOT_CSV = (".xlsx", ".parquet", ".npy", ".npz", ".safetensors", ".gz")
TableFile = Annotated[
    Path,
    Argument(
        help="A table with a header: .csv, .tsv, .txt, .xlsx or .parquet; or libsvm's text.",
        metavar="TABLE",
    ),
]
DayFirst = Annotated[
    bool | None,
    Option(
        "--day-first/--month-first",
        help="How to read a date such as 03/04/2024, if the table does not show it.",
        show_default=False,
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


def _check_target(y: Any, table: Path) -> None:
    if len(y) < _LEAST_ROWS:
        raise ValueError(f"{table} has {len(y)} rows with a {y.name}, but needs {_LEAST_ROWS}")
    if y.nunique() < 2:
        raise ValueError(f"{y.name} is {y.iloc[0]} in every row, which leaves nothing to learn")
    if y.dtype.kind != "f" and 2 * y.nunique() > len(y):
        raise ValueError(f"{y.name} has {y.nunique()} classes in {len(y)} rows, too many to learn")


def _inputs_for(fitted: Any, text: Any, day_first: bool | None) -> Any:
    """The columns of a table that a model needs. Dates are read as in training, unless told."""
    from warpfit.estimators.table.dates import Dates
    from warpfit.io.tables import columns

    x = columns.frame(text, fitted.numeric, [*fitted.categories, *fitted.encoders])
    for name, encoder in fitted.encoders.items():
        if isinstance(encoder, Dates):
            order = encoder.day_first if day_first is None else day_first
            x[name] = columns.dates(text, name, order)[0]
    return x


def train(
    table: TableFile,
    target: Annotated[str, Option(help="The column to predict.")],
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.")],
    model: Annotated[str, Option(help="mlp, mbp, rbf or svm.")] = "mlp",
    drop: Annotated[list[str] | None, Option(help="Columns to leave out: id,date.")] = None,
    as_text: Annotated[
        list[str] | None, Option("--text", help="Columns of codes, not quantities or dates.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(help="Columns of quantities that look like row numbers or codes.")
    ] = None,
    task: Annotated[str, Option(help="auto, classify or regress.")] = "auto",
    test_size: Annotated[
        float | None,
        Option(min=0, max=0.9, help=f"The share of rows to score on: {_TEST_SIZE} unless given."),
    ] = None,
    cv: Annotated[
        int | None, Option(min=2, help="Score by cross-validation, with this many folds.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="A parameter of the estimator, such as C=10.")
    ] = None,
    day_first: DayFirst = None,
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
    from warpfit.cli import scores
    from warpfit.cli.inputs import reading_options
    from warpfit.cli.outputs import check_model_destination, print_json, recording_warnings
    from warpfit.data.inputs.checks import one_of
    from warpfit.estimators.table import TableModel
    from warpfit.estimators.table.dates import Dates
    from warpfit.io.arrays import reading_table
    from warpfit.io.tables import columns

    reading = reading_options(locals())
    kinds = _MODELS[one_of(model, "--model", [*_MODELS])]
    classify, chosen = _TASKS[one_of(task, "--task", [*_TASKS])], _parse_settings(settings or [])
    if cv and test_size:
        raise ValueError("--cv holds out every row in turn, so leave out --test-size")
    check_model_destination(output, table)
    with recording_warnings() as warned:
        with reading_table(table, reading) as text:
            left_out, coded, kept = map(options.names_in, (drop, as_text, keep))
            x, orders = columns.features(text, [target, *left_out], coded, kept, day_first)
            y = columns.target(text, target, classify)  # now that the decimal mark is known
        if y.isna().any():
            warn(f"{y.isna().sum()} rows are left out: their {target} is empty, NA or the like")
            x, y = x[y.notna()], y.dropna()
        _check_target(y, table)
        kind = kinds[is_numeric := y.dtype.kind == "f"]
        estimator = getattr(wf, kind)(random_state=seed, device=device, verbose=-quiet)
        # An SVM's probabilities take several more fits, so only the saved model has them.
        saved_only = {"probability": chosen.pop("probability", True)} if kind == "SVC" else {}
        estimator.set_params(**chosen)
        began = perf_counter()
        if cv:
            score = scores.cross_validate(estimator, x, y, cv, seed)
        else:
            share = _TEST_SIZE if test_size is None else test_size
            score = scores.hold_out(estimator, x, y, share, seed)
        fitted = TableModel.fitted(estimator.set_params(**saved_only), x, y)
        for name, encoder in fitted.encoders.items():
            if isinstance(encoder, Dates):
                encoder.day_first = orders[name]
        estimator.verbose, seconds = 0, perf_counter() - began
    wf.save(fitted, output)
    encodings = {name: str(encoder) for name, encoder in fitted.encoders.items()}
    if as_json:
        fields = {"kind": kind, "target": target, "features": [*x], "rows": len(y)}
        fields["seconds"] = seconds
        if not is_numeric:
            fields["classes"] = estimator.classes_
        fields |= {"encodings": encodings, **score, "warnings": warned, "files": [output]}
        print_json(fields)
    elif not quiet:
        what = "a number" if is_numeric else f"{y.nunique()} classes"
        print(
            f"{kind} for {target} ({what}) from {x.shape[1]} columns and {len(y)} rows, in "
            f"{seconds:.2f} s"
        )
        for name, inputs in encodings.items():
            print(f"{name} gives {inputs}")
        if cv:
            print(scores.as_text(score, "cross-validated ", f" over {cv} folds"))
        elif (held := score["held_out_rows"]) > 1:
            print(scores.as_text(score, "held-out ", f" on {held} rows"))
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
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add each class's probability.")
    ] = False,
    day_first: DayFirst = None,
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

    from warpfit.cli import scores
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
    if probabilities:
        fitted._require_probabilities()
    fitted.estimator.device = choose_device(device)
    with recording_warnings() as warned:
        with reading_table(table, reading, fitted.numeric) as text:
            x, y = _inputs_for(fitted, text, day_first), None
            places = text.places(options.names_in(keep))
            result = pd.DataFrame(dict(enumerate(map(text.texts, places))), range(len(text)))
            result.columns = [text.header[i] for i in places]
            if text.has(fitted.target):
                try:
                    y = columns.target(text, fitted.target, is_classifier(fitted.estimator))
                except ValueError as error:
                    warn(f"there is no score, since {error}")
        predicted, by_class = fitted.predict(x), {}
        if probabilities:
            by_class = dict(zip(fitted.classes_.tolist(), fitted.predict_proba(x).T, strict=True))
    score = {}
    if y is not None and y.count() > 1:
        score = scores.score(y.dropna(), predicted[y.notna()], getattr(fitted, "classes_", []))
    added = {"prediction": predicted} | {f"probability_{c}": p for c, p in by_class.items()}
    result = pd.concat([result, pd.DataFrame(added)], axis=1)
    if output is not None:
        export.write_csv(output, result)
    if as_json:
        fields = {"predictions": predicted} | ({"probabilities": by_class} if by_class else {})
        print_json(fields | score | {"warnings": warned})
    elif output is None:
        print(export.as_csv(result).replace("\r\n", "\n"), end="")
    if not (as_json or quiet):
        said = [scores.as_text(score, "", f" against {fitted.target}")] if score else []
        for line in said + [f"wrote {len(result)} predictions to {output}"] * bool(output):
            print(line, file=sys.stdout if output else sys.stderr)
