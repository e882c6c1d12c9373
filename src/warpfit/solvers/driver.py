"""The host's side of every iterative fit."""

from warpfit.runtime.warning import warn


def warn_of_doubtful_fit(message: str) -> None:
    from sklearn.exceptions import ConvergenceWarning  # importing it takes a second

    warn(message, ConvergenceWarning)


def warn_of_no_convergence(
    method: str, max_iter: int, steps: str = "sweeps", remedy: str = "Raise max_iter or tol"
) -> None:
    warn_of_doubtful_fit(f"{method} did not converge in {max_iter} {steps}. {remedy}")
