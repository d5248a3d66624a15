"""Generalised linear models with group effects, from a formula.

`model` binds a formula to a table, which it reads as a `coded_table`. `assembly` then standardises the `design_matrix`,
makes a `rough_fit` by `least_squares`, chooses `priors`, and builds the compiled model of `linear`. `anchors` keeps
what those took from the rows. Once the loss is known, `widening` suits the default priors to it. `forecaster` predicts.
Formulas for other parameters are `parts`, and `smooths` has the penalties of `s(x)`.

Whatever depends on the response's distribution is in `families`. An ordinal response has `cutpoints`, and its rough
fits are in `rough_ratings`. Cox's model has the folder `cox`.

Fixed effects are fitted in a `panel`. Their `profile` is the regression that they leave, `absorbing` binds that, and
`fitted_effects` is what predictions keep of them. If they were written as predictors, `dummies` gives their draws.
"""

FAMILY_CLASSES = {
    "gaussian": "normal:Gaussian",
    "student": "normal:Student",
    "lognormal": "normal:LogNormal",
    "gamma": "gamma:Gamma",
    "weibull": "weibull:Weibull",
    "cox": "cox:Cox",
    "beta": "beta:Beta",
    "bernoulli": "binomial:Bernoulli",
    "binomial": "binomial:Binomial",
    "beta_binomial": "beta_binomial:BetaBinomial",
    "categorical": "categorical:Categorical",
    "ordinal": "ordinal:Ordinal",
    "poisson": "counts:Poisson",
    "quasi_poisson": "quasi_poisson:QuasiPoisson",
    "negative_binomial": "counts:NegativeBinomial",
    "hurdle_poisson": "hurdle:HurdlePoisson",
    "hurdle_negative_binomial": "hurdle:HurdleNegativeBinomial",
    "hurdle_gamma": "hurdle:HurdleGamma",
    "hurdle_lognormal": "hurdle:HurdleLogNormal",
    "zero_inflated_poisson": "zero_inflated:ZeroInflatedPoisson",
    "zero_inflated_negative_binomial": "zero_inflated:ZeroInflatedNegativeBinomial",
}
"""Each family's file in `families` and its class. They are text, so that the command line's help needs no JAX."""
