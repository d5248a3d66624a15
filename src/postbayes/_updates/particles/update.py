"""The updates `Flow`, a Wasserstein gradient flow, and `Ensemble`, a deep or anchored ensemble."""

from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from postbayes._engines.run import Run
from postbayes._errors import ModelError, listing
from postbayes._models.model import Capability
from postbayes._models.problem import Problem
from postbayes._objective import propriety
from postbayes._objective.objective import Objective
from postbayes._objective.rates.base import Rate
from postbayes._objective.task import Task, prepare, refuse_unassigned
from postbayes._updates.base import (
    Fitted,
    Need,
    Outcome,
    Requirements,
    Update,
    describe_mixture,
    outcome_of,
    update_text,
)
from postbayes._updates.particles.energy import FlowEnergy, Repulsion, mixture_score_for
from postbayes._updates.particles.ensemble import fit_members, fit_networks
from postbayes._updates.particles.flow import run_flow
from postbayes._updates.particles.starts import sample_prior
from postbayes._updates.scalar_rate import check_rate, resolve_rate
from postbayes._updates.variational.diagnostics import summary_names
from postbayes._validation import flag, number, whole_number
from postbayes.losses._base import Loss
from postbayes.losses._density import Log

_PRIOR_DRAWS = 1024


@dataclass(frozen=True, repr=False)
class Flow(Update):
    r"""The $q$ that minimises $\lambda\,\mathcal{L}(q) + w\,MMD^2(q, \pi) + KL(q, \pi)$, found by moving particles.

    No shape is assumed for $q$, and there is no step size to set. With the defaults the particles are
    independent Langevin chains, and $q$ is the Gibbs posterior.

    Attributes:
        loss: One of `losses`, or a subclass of `losses.Loss`. $\mathcal{L}(q)$ is the mean of its sum over $q$.
        rate: $\lambda$: a number, or a rule from `rates` that gives one. By default it is 1 for the log loss
            and the trace rate for others.
        repulsion: $w$. It pushes the particles apart, and towards the prior.
        bandwidth: That of the repulsion's Gaussian kernel, on the unconstrained parameters. By default it is
            the median distance between draws from the prior.
        particles: How many move together. By default from 16 to 64, or 8 for a network.
        predictive: Let $\mathcal{L}(q)$ score the mixture of the particles' distributions, by `Log` or `MMD`.
            The spread then stays wide where the model cannot fit the rows, and is no credible interval.

    Examples:
        >>> Flow(repulsion=1)
        Flow(repulsion=1.0)

    References:
        Wild, Ghalebikesabi, Sejdinovic and Knoblauch (2023); Shen, Knoblauch, Power and Oates (2025).
    """

    loss: Loss = field(default_factory=Log)
    _: KW_ONLY
    rate: float | Rate | None = None
    repulsion: float = 0.0
    bandwidth: float | None = None
    particles: int | None = None
    predictive: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", check_rate("Flow", self.loss, self.rate))
        object.__setattr__(self, "repulsion", number("Flow", "repulsion", self.repulsion, 0, closed=True))
        object.__setattr__(self, "predictive", flag("Flow", "predictive", self.predictive))
        if self.particles is not None:
            object.__setattr__(self, "particles", whole_number("Flow", "particles", self.particles, 2))
        if self.bandwidth is not None:
            object.__setattr__(self, "bandwidth", number("Flow", "bandwidth", self.bandwidth, 0))
            if not self.repulsion:
                raise ModelError(
                    "Flow: bandwidth is that of the repulsion, which is 0. Give a repulsion too or, for the "
                    "kernel score, use losses.MMD(bandwidth)."
                )
        if self.predictive and not self.loss._scores_mixtures:
            raise ModelError(
                f"predictive=True scores a mixture, which {self.loss!r} cannot. Use losses.Log(), or losses.MMD() "
                "to resist outliers."
            )

    def __repr__(self) -> str:
        return update_text(self)

    def _requires(self) -> Requirements:
        needs = (Need(Capability.PARAMETERS, repr(self)), Need.of_loss(self.loss))
        return Requirements(needs, without_sampler="Flow")

    def _run(self, problem: Problem, run: Run) -> Outcome:
        is_network, is_gibbs = bool(problem.parameters.opaque), not (self.repulsion or self.predictive)
        if problem.parameters.improper and not is_gibbs:
            reason = "repulsion draws the particles towards the prior"
            if self.predictive:
                reason = "only the prior holds a particle that the mixture can spare"
            raise ModelError(
                f"{listing(problem.parameters.improper)} needs a proper prior here, since {reason}."
            )
        is_bayes = is_gibbs and self.loss._is_log_loss and self.rate in (None, 1)
        if not is_bayes:
            refuse_unassigned(problem)
        task = _prepare_task(self, problem, run)
        if self.loss.bounded and not is_network:
            propriety.is_proper(task, task.pilot.start)
        elif is_gibbs:
            propriety.check_separation(task, task.pilot.start)
        objective = task.objective.replace(rate=resolve_rate(task, self.rate))

        theta = run_flow(task, self._energy(task, objective), self.particles)
        if self.predictive:
            describe_mixture(run.record)
        elif is_network:
            run.record.choose(kind="Langevin ensemble")
            run.record.note(
                "Each particle explores one of the network's many modes, and all count equally. So the draws "
                "only approximate the posterior, and their intervals are not credible intervals."
            )
            run.record.withhold(
                summary_names(task.problem, theta[0]), "the particles are no sample of the posterior"
            )
        return _outcome(task, objective, theta, is_gibbs=is_gibbs and not is_network)

    def _energy(self, task: Task, objective: Objective) -> FlowEnergy:
        mixture, repulsion = mixture_score_for(task) if self.predictive else None, None
        if self.repulsion:
            prior = sample_prior(task, _PRIOR_DRAWS)
            repulsion = Repulsion.of(prior, self.repulsion, self.bandwidth)
            task.run.record.choose(repulsion_bandwidth=repulsion.bandwidth)
            if prior.warning:
                task.run.record.warn(prior.warning)
        return FlowEnergy(objective.replace(adjustment=None, fence=None), mixture, repulsion)


@dataclass(frozen=True, repr=False)
class Ensemble(Update):
    """A deep ensemble: the minimisers of the loss from different starts. It is not a Bayesian posterior.

    A minimum's share of the members is the share of the starts that lie in its basin, however deep it is.
    Starts are draws from the prior or, for a network, the usual random weights.

    Attributes:
        loss: One of `losses`, or a subclass of `losses.Loss`.
        members: By default from 10 to 200, or 8 for a network.
        anchored: Pull each member towards its own draw from the prior. Otherwise there is no prior term.
        rate: For anchored members, the weight of the loss against that pull; by default as for `Flow`.

    Examples:
        >>> Ensemble(members=5, anchored=True)
        Ensemble(members=5, anchored=True)

    References:
        Lakshminarayanan, Pritzel and Blundell (2017); Pearce, Leibfried and Brintrup (2020).
    """

    loss: Loss = field(default_factory=Log)
    _: KW_ONLY
    members: int | None = None
    anchored: bool = False
    rate: float | Rate | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "anchored", flag("Ensemble", "anchored", self.anchored))
        if self.members is not None:
            object.__setattr__(self, "members", whole_number("Ensemble", "members", self.members, 1))
        if self.anchored:
            object.__setattr__(self, "rate", check_rate("Ensemble", self.loss, self.rate))
            return
        check_rate("Ensemble", self.loss, 1.0)
        if self.rate is not None:
            raise ModelError("Ensemble: a rate does not move the loss's minima. It is for anchored=True.")

    def __repr__(self) -> str:
        return update_text(self)

    def _requires(self) -> Requirements:
        needs = (Need(Capability.PARAMETERS, repr(self)), Need.of_loss(self.loss))
        return Requirements(needs, without_sampler="Ensemble")

    def _run(self, problem: Problem, run: Run) -> Outcome:
        self._check_problem(problem, run)
        task = _prepare_task(self, problem, run)
        if not self.anchored:
            _warn_of_dependence(problem, run)
        objective = task.objective.replace(rate=resolve_rate(task, self.rate) if self.anchored else 1.0)
        unadjusted = objective.replace(adjustment=None, fence=None)
        if problem.parameters.opaque:
            members = fit_networks(task, unadjusted, self.members or 8, self.anchored)
        else:
            members = fit_members(task, unadjusted, self.members, self.anchored)
        run.record.choose(kind="anchored ensemble" if self.anchored else "deep ensemble")
        cause = "the prior's draws that anchor them" if self.anchored else "where they started"
        run.record.note(
            f"The draws repeat {len(members)} members, whose spread comes from {cause}. Its intervals are not "
            "credible intervals."
        )
        run.record.withhold(
            summary_names(task.problem, members[0]), "the members are no sample of a posterior"
        )
        return _outcome(task, objective, members[np.arange(run.draws) % len(members)], is_gibbs=False)

    def _check_problem(self, problem: Problem, run: Run) -> None:
        refuse_unassigned(problem)
        if self.members is not None and self.members > run.draws:
            raise ModelError(f"{run.draws:,} draws cannot hold {self.members:,} members. Ask for more draws.")
        if self.anchored and problem.parameters.improper:
            raise ModelError(
                f"Anchors are draws from the prior, so {listing(problem.parameters.improper)} needs a proper one."
            )
        if problem.has_latent_values:
            raise ModelError(
                "Group effects are pinned down by their prior, which an ensemble does not read. Use Flow(), or "
                "make the group a predictor."
            )
        if problem.parameters.opaque and not self.loss._has_rows:
            raise ModelError("Networks stop by rows that they hold out, so the loss needs one value a row.")


def _warn_of_dependence(problem: Problem, run: Run) -> None:
    """Warn of a design that the minima of a loss do not use. Weights move them, and a network holds out clusters."""
    units, is_network = problem.units, bool(problem.parameters.opaque)
    used = ("weights", "cluster") if is_network and units.second_cluster is None else ("weights",)
    if unused := [name for name in units.arguments if name not in used]:
        advice = "Bagged(Ensemble())" if is_network else "Bootstrap()"
        run.record.warn(
            f"The minima of a loss do not allow for {' or '.join(unused)}. {advice} resamples to match."
        )


def _prepare_task(update: Flow | Ensemble, problem: Problem, run: Run) -> Task:
    run.progress.stage("Finding a start")
    rate = update.rate if isinstance(update.rate, float) else None
    is_bayes = update.rate is None and update.loss._is_log_loss
    task = prepare(problem, update.loss, run, rate=1.0 if is_bayes else rate)
    propriety.check_start(task, task.pilot.start)
    propriety.check_integrals(task, task.pilot.start[None])
    return task


def _outcome(task: Task, objective: Objective, theta: np.ndarray, *, is_gibbs: bool) -> Outcome:
    propriety.check_integrals(task, theta[:3])
    return outcome_of(Fitted(task, objective, theta, None, is_gibbs=is_gibbs), theta[:64])
