"""The tags by which files name classes, and some classes' fields, are the file format. Add to them, but change none."""

import inspect

import numpyro.distributions as dist
import pytest

import postbayes as pb
from postbayes._results.storage import settings as tags

SETTINGS = {
    "update": "Bagged Bayes Bootstrap Ensemble Flow Gibbs Martingale Power Robust Variational",
    "regression": "Regression",
    "conjugate": "NormalInverseGamma",
    "model": "GaussianProcess Network Simulator Unnormalised",
    "loss": "Alpha Beta Custom DiscreteFisher Energy Gamma Hellinger Hinge Huber Log MMD Quantile ScoreMatching "
    "Squared Stein TotalVariation",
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
    assert {kind: tags.words for kind, tags in tags.SETTINGS.items()} == SETTINGS
    assert [tags.model_class(tag)._tag for tag in MODELS.split()] == MODELS.split()
    assert set(tags.PREDICTORS) == set(PREDICTORS.split())


@pytest.mark.parametrize("module", [pb.losses, pb.rates, pb.divergences, pb.predictives])
def test_every_public_setting_has_a_tag_that_finds_it(module):
    bases = (pb.losses.Loss, pb.rates.Rate, pb.divergences.Divergence, pb.predictives.Predictive)
    for cls in (getattr(module, name) for name in module.__all__):
        if inspect.isclass(cls) and cls not in bases:
            assert tags.setting_class(*tags.setting_tag(cls)) is cls


def test_a_tag_does_not_depend_on_the_class_name():
    pb.Robust.__name__ = "Renamed"
    try:
        assert tags.setting_tag(pb.Robust) == ("update", "Robust")
    finally:
        pb.Robust.__name__ = "Robust"


def test_only_listed_classes_are_built():
    for kind, tag in [("update", "fit"), ("loss", "Loss"), ("distribution", "constraints")]:
        with pytest.raises(LookupError):
            tags.setting_class(kind, tag)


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
