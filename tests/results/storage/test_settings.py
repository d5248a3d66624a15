"""The tags by which files name classes, and some classes' fields, are the file format. Add to them, but change none."""

import dataclasses
import inspect

import numpyro.distributions as dist
import pytest

import postbayes as pb
from postbayes._models.noise.learning import Noise, Shape
from postbayes._models.noise.spread import Spread, Term
from postbayes._models.regression import design_matrix, rough_fit
from postbayes._objective.robust.residuals import Band, LocalScale
from postbayes._results.storage import settings
from postbayes._updates.martingale import rows

SETTINGS = {
    "update": "Bagged Bayes Bootstrap Calibrated Ensemble Flow Gibbs Martingale Power Robust Variational",
    "regression": "Regression",
    "conjugate": "NormalInverseGamma",
    "model": "GaussianProcess Network Simulator Unnormalised",
    "loss": "Alpha Beta Custom DiscreteFisher Energy Gamma Hellinger Hinge Huber Log MMD PartialLikelihood "
    "Quantile ScoreMatching Squared Stein TotalVariation",
    "rate": "Coarsened Coverage HolmesWalker Information LeaveOneOut SafeBayes Sandwich",
    "divergence": "Alpha Beta Gamma KL MMD Renyi ReverseKL Wasserstein",
    "predictive": "Copula Parametric Quantile Urn",
}
MODELS = "none regression numpyro pymc GaussianProcess Network Simulator Unnormalised"
PREDICTORS = (
    "CompletedData CopulaClassifier CopulaDensity CopulaJoint FittedProcess QuantileFit Resampled UrnFit"
)


@pytest.mark.quick
def test_the_tags_are_as_pinned():
    assert {kind: tags.words for kind, tags in settings.SETTINGS.items()} == SETTINGS
    assert [settings.model_class(tag)._tag for tag in MODELS.split()] == MODELS.split()
    assert set(settings.PREDICTORS) == set(PREDICTORS.split())


@pytest.mark.parametrize("module", [pb.losses, pb.rates, pb.divergences, pb.predictives])
def test_every_public_setting_has_a_tag_that_finds_it(module):
    bases = (pb.losses.Loss, pb.rates.Rate, pb.divergences.Divergence, pb.predictives.Predictive)
    for cls in (getattr(module, name) for name in module.__all__):
        if inspect.isclass(cls) and cls not in bases:
            assert settings.setting_class(*settings.setting_tag(cls)) is cls


def test_a_tag_does_not_depend_on_the_class_name():
    pb.Robust.__name__ = "Renamed"
    try:
        assert settings.setting_tag(pb.Robust) == ("update", "Robust")
    finally:
        pb.Robust.__name__ = "Robust"


def test_only_listed_classes_are_built():
    for kind, tag in [("update", "fit"), ("loss", "Loss"), ("distribution", "constraints")]:
        with pytest.raises(LookupError):
            settings.setting_class(kind, tag)


@pytest.mark.parametrize(
    "prior",
    [
        dist.StudentT(3, 0.1, 2.5),
        dist.LogNormal(0.1, 0.3),
        dist.TruncatedNormal(0.1, 1.0, low=0.0),
        dist.TruncatedNormal(0.1, 1.0, low=-1.0, high=2.0),
        dist.Uniform(-1, 2),
        dist.InverseGamma(2.0, 3.0),
        dist.Beta(2.0, 3.0),
        dist.HalfCauchy(2.0),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_usual_priors_are_stored(prior):
    restored = settings.from_stored(settings.to_stored(pb.Regression("y ~ x", priors={"x": prior})))
    assert restored.priors["x"].log_prob(0.4) == pytest.approx(prior.log_prob(0.4))


SAVED_FIELDS = {
    Band: "theta covariance low high scale common_value",
    LocalScale: "middle spread reach level coefficients",
    Noise: "spread shape is_scaled is_logged is_count limits",
    Shape: "levels knots tail_scales tail_rows",
    Spread: "intercept terms limits",
    Term: "variable kind centre width levels coefficients",
    design_matrix.Columns: "centre scale basis inflation",
    rough_fit.RoughFit: "coefficients level reach noise residual_scale sigma is_rounded",
    rough_fit.RoughGroup: "sd column_scale information pull overlap",
    rows.Columns: "names design levels typical spans",
    rows.Future: "count horizon forward",
    settings.PREDICTORS["CompletedData"]: "reported values",
    settings.PREDICTORS["CopulaClassifier"]: "y chances",
    settings.PREDICTORS["CopulaDensity"]: "scores reach",
    settings.PREDICTORS["CopulaJoint"]: "cloud",
    settings.PREDICTORS["QuantileFit"]: "beta terms effective_rows missing_mean missing_variance",
    settings.PREDICTORS["UrnFit"]: "frequency cluster",
}


@pytest.mark.quick
@pytest.mark.parametrize("cls", SAVED_FIELDS, ids=lambda cls: cls.__name__)
def test_fields_that_are_saved_under_their_own_names_keep_them(cls):
    """To rename one, first make the class store and restore it under the old key."""
    assert set(SAVED_FIELDS[cls].split()) <= {field.name for field in dataclasses.fields(cls)}
