"""The groups of flags that the commands take. The docstring of each field is its help."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from postbayes._models.regression import FAMILY_CLASSES


def _refuse_unknown_flag(_: type, path: str | None) -> None:
    """Refuse a mistyped flag, which would pass for a path because `-` must be allowed there."""
    if path and path.startswith("-") and path != "-":
        raise ValueError(f"There is no option {path}. For a file of that name, write ./{path}")


Source = Annotated[str, Parameter(allow_leading_hyphen=True, validator=_refuse_unknown_flag)]
UpdateName = Literal[
    "bayes",
    "calibrated",
    "robust",
    "power",
    "gibbs",
    "bootstrap",
    "bagged",
    "martingale",
    "variational",
    "flow",
    "ensemble",
]
LossName = Literal["log", "beta", "gamma", "squared", "huber", "quantile", "hinge", "mmd", "energy"]
DivergenceName = Literal["kl", "reverse-kl", "renyi", "alpha", "beta", "gamma", "mmd", "wasserstein"]

MODEL = Group("Model", sort_key=0)
DESIGN = Group("How the rows were gathered", sort_key=1)
UPDATE = Group("Update", sort_key=2)
SAMPLING = Group("Sampling", sort_key=3)
OUTPUT = Group("Output", sort_key=4)
READING = Group("Reading the table", sort_key=5)
LIVE = Group("Live data", sort_key=6)

OneUpdate = Annotated[UpdateName | None, Parameter(group=UPDATE)]
Switch = Annotated[bool, Parameter(group=OUTPUT)]
Target = Annotated[Path | None, Parameter(group=OUTPUT)]


def given(*groups: object) -> dict[str, Any]:
    """The flags that the user set in these groups, by name."""
    return {name: value for group in groups for name, value in vars(group).items() if value is not None}


@Parameter(name="*", group=MODEL)
@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    family: Annotated[str | None, Parameter(help=f"{', '.join(FAMILY_CLASSES)}. By default gaussian.")] = None
    link: str | None = None
    """By default the family's usual link."""
    part: list[str] | None = None
    """A formula for another parameter of the family, as in "sigma ~ g" or "zero ~ x". Can be repeated."""
    priors: Literal["flat"] | None = None
    """By default they are wide, and set from robust scales."""
    hidden: list[int] | None = None
    """Fit a neural network with a hidden layer this wide. Can be repeated."""
    kernel: Literal["matern12", "matern32", "matern52", "rbf"] | None = None
    """Fit a Gaussian process with this kernel."""


@Parameter(name="*", group=UPDATE)
@dataclass(frozen=True, kw_only=True)
class UpdateFlags:
    rate: str | None = None
    """For power, gibbs, variational, flow and anchored ensembles: a number, or sandwich, information,
    coverage, safebayes, leave-one-out, holmes-walker or coarsened. By default gibbs uses the sandwich."""
    alpha: float | None = None
    """For the coarsened rate: the number of rows beyond which the model is not trusted. By default
    it is chosen."""
    loss: LossName | None = None
    """For any update but bayes, calibrated, robust and power. gibbs needs one, and the others default to log."""
    power: str | None = None
    """For the beta and gamma losses: a number (0.25 by default), or efficiency or hyvarinen to choose one."""
    level: float | None = None
    """For the quantile loss: 0.5 fits the median."""
    threshold: float | None = None
    """For the huber loss; 1.345 by default."""
    unit: float | None = None
    """For the beta, gamma and huber losses; by default a robust scale of the residuals."""
    penalty: float | None = None
    """For bootstrap: the weight of the prior; 0 by default."""
    bags: int | None = None
    """For bagged; 100 by default."""
    predictive: Literal["urn", "parametric", "copula", "quantile"] | None = None
    """For martingale: the rule that predicts the next row; by default the model's own."""
    guide: Literal["mean-field", "low-rank", "full-rank"] | None = None
    """For variational; mean-field by default."""
    divergence: DivergenceName | None = None
    """For variational; kl by default."""
    order: float | None = None
    """For the renyi, alpha, beta and gamma divergences."""
    batch: int | None = None
    """For variational: how many rows each step reads."""
    mixture: bool | None = None
    """For variational and flow: score the mixture of the draws' predictions (prediction-centric)."""
    repulsion: float | None = None
    """For flow; 0 by default."""
    particles: int | None = None
    """For flow."""
    members: int | None = None
    """For ensemble."""
    anchored: bool | None = None
    """For ensemble: pull each member towards its own draw from the prior."""


@Parameter(name="*", group=DESIGN)
@dataclass(frozen=True, kw_only=True)
class DesignFlags:
    cluster: list[str] | None = None
    """The column that names the independent unit. Give it twice for two columns, such as firm and year."""
    time: str | None = None
    """The column of numbers or dates that orders a series or, with --cluster, a panel."""
    weights: str | None = None
    """The column of survey or inverse-probability weights. A weight of 0 leaves a row out of a subpopulation."""
    strata: str | None = None
    """The column that names the strata within which a survey drew its clusters, or its rows."""
    frequency: str | None = None
    """The column that says how many copies each row stands for."""


@Parameter(name="*", group=SAMPLING)
@dataclass(frozen=True, kw_only=True)
class FitFlags:
    dropna: Annotated[bool | None, Parameter(group=MODEL)] = None
    """Leave out rows with a missing value. Otherwise they are an error."""
    seed: int | None = None
    """The same seed gives the same draws. Without one, a seed is drawn and printed."""
    draws: int | None = None
    """4000 by default."""
    engine: Literal["auto", "independence", "nuts", "smc"] | None = None
    """By default the cheapest sampler that passes its own checks."""
    scheduler: str | None = None
    """The address of a Dask scheduler, whose workers run the chains, bootstraps, bags and ensemble members."""


@Parameter(name="*", group=READING)
@dataclass(frozen=True, kw_only=True)
class ReadFlags:
    sep: str | None = None
    """The character between cells, or tab or space."""
    decimal: str | None = None
    """The decimal mark: a point or a comma."""
    encoding: str | None = None
    """For a text file that is not UTF-8, UTF-16 or cp1252."""
    sheet: str | None = None
    """A workbook's sheet: its name, or its number from 1."""
    header: int | None = None
    """The line with the column names, from 1. With 0 they are V1, V2 and so on."""
    skip: list[int] | None = None
    """A line to leave out, from 1. Can be repeated."""
    missing: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None
    """A further mark for a missing value, such as -999. Can be repeated."""
    text: list[str] | None = None
    """A column to keep as labels. Can be repeated."""


@Parameter(name="*", group=READING)
@dataclass(frozen=True, kw_only=True)
class DatedReadFlags(ReadFlags):
    dates: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year, if the dates leave it open."""


@Parameter(name="*", group=READING)
@dataclass(frozen=True, kw_only=True)
class TimeFlags:
    time: str | None = None
    """The column of times. By default it is the one with dates, or with a name such as time or year."""
    dates: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year, if the dates leave it open."""


@Parameter(name="*", group=LIVE)
@dataclass(frozen=True, kw_only=True)
class LiveFlags:
    follow: bool = False
    """Read standard input as it comes, and answer each row with a line of CSV or JSON."""
    warmup: int | None = None
    """With --follow, the rows from which the noise is estimated before any answer; 100 by default."""


@Parameter(name="*", group=MODEL)
@dataclass(frozen=True, kw_only=True)
class DetectorFlags:
    method: Literal["robust", "beta", "score-matching", "standard"] | None = None
    """robust by default."""
    hazard: float | None = None
    """The prior probability of a change at each row; 0.01 by default."""
    trend: Annotated[bool | None, Parameter(negative="--no-trend")] = None
    """Whether segments have slopes. By default they do if that fits clearly better, or with --follow."""
    burst: float | None = None
    """The mean length of a burst of outliers, 10 by default; 0 for none."""
    rate: float | None = None
    """How much each row counts; lower gives fewer changes. By default it allows for noise that wanders."""
    scale: float | None = None
    """The size of the noise, by default estimated."""
