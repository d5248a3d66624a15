"""Draw φ together with the effects, for models in which those cannot be integrated out cheaply.

A sweep makes the `moves` in turn. This module runs the chains, and tunes the moves and their coordinates.
"""

import math
from functools import partial

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtri

from postbayes._engines.run import Run
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.runtime.parallel import block_size, in_threads
from postbayes._engines.runtime.progress import Tick
from postbayes._engines.target import CHAINS, Sample
from postbayes._models.mixed.coordinates import Effects
from postbayes._models.mixed.model import Mixed
from postbayes._objective.mixed.joint import JointDensity
from postbayes._objective.mixed.moves import Kept, Noise, Point, Tuning, advance
from postbayes._objective.mixed.ridges import Ridges, Transfer
from postbayes._objective.mixed.start import find_start
from postbayes._objective.mixed.whitening import Expansion, Hierarchy, SdTransform
from postbayes._objective.sampling import Draws, chain_length

_WINDOWS = (4, 5, 5, 10, 25, 50)
"""Warm-up sweeps between changes of coordinates."""

_FURTHER_WINDOWS = (75, 100)
"""These follow only if the paths need to be long."""

_LONG_WINDOW = 25
"""So many sweeps show the variance parameters' correlations, and how fast they move."""

_PATH_ACCEPTANCE = 0.85
_RIDGE_ACCEPTANCE = 0.5
_MAX_STEP_SIZE = 1.45
_MAX_STEPS = 64

_LEAST_DURATION = 1.35
"""The length of a path through a standard Normal. At π / 2 its end would be independent of its start."""

_TURN = 1.15
"""The paths are lengthened until the slowest variance parameter's autocorrelation is the cosine of this."""

_DIVERGENT = -1000.0
"""A path whose log Metropolis ratio is below this has diverged, as in NUTS."""

_MAX_REPEATS = 2
_MAX_THINNING = 8
_LEAST_EFFICIENCY = 0.25


def sample(model: Mixed, run: Run) -> tuple[Draws, Effects] | None:
    """Draws of φ and of the effects. None if the posterior does not suit this sampler."""
    with np.errstate(all="ignore"):
        sampler = _Sampler(model, run.rng)
        if not sampler.warm_up(run.progress.stage("Warming up")):
            return None
        thinning, repeats = 1, 0
        while True:
            kept = sampler.run(chain_length(run.draws), thinning, run.progress.stage("Sampling"))
            effects = [own.reshape(len(own), -1, own.shape[3]) for own in kept.effects]
            draws = Draws.of_values(
                sampler.as_sample(kept, thinning),
                model.coordinates.named(_pooled(kept.phi), effects),
                model.coordinates.parameters.labels,
            )
            efficiency = draws.least_ess / len(draws.theta)
            is_good = draws.mixes_well(1.01) and efficiency >= _LEAST_EFFICIENCY and not _divergences(kept)
            if is_good or repeats == _MAX_REPEATS:
                break
            # Draws that mix slowly tune the sampler, which goes again and keeps one sweep in a few.
            shortfall = 1.3 * max(1, _LEAST_EFFICIENCY / (efficiency + 1e-3))
            if repeats == 0:
                shortfall /= max(1, sampler.tune(kept)) ** 1.5  # Longer paths make up some of it.
            if _divergences(kept):
                sampler.step_size /= 2
            thinning, repeats = min(_MAX_THINNING, math.ceil(thinning * shortfall)), repeats + 1
    if draws.has_failed and not draws.mixes_well(1.05):
        return None
    return draws, effects


class _Sampler:
    """The chains, and the settings that they share.

    What it keeps begins with the axes (chains, sweeps), but that the effects have their columns before those.
    """

    def __init__(self, model: Mixed, rng: np.random.Generator) -> None:
        self._model, self._density = model, on_device(JointDensity.of(model))
        self._rngs, self._size, self._count = rng.spawn(CHAINS), model.coordinates.size, model.x.shape[1]
        self.step_size, self._duration, self._angle = 0.5, _LEAST_DURATION, math.pi / 2
        width = self._size + sum(factor.size * factor.count for factor in model.factors)
        self._capacity = block_size(width, 2**16, 128)
        self._points: list[Point] = []

    def warm_up(self, tick: Tick) -> bool:
        """Reach the posterior, and learn its shape. False if the chains cannot move."""
        phi, effects = find_start(self._model)
        if not self._expand(phi[None], effects):
            return False
        self._transfers = on_device(Transfer.all_of(self._model, self._hierarchies))
        effects = [own[:, 0] for own in effects]
        position = np.zeros(self._size + sum(own.size for own in effects))
        self._points = [Point(position, effects, -np.inf, position, effects)] * CHAINS
        # The rows fix no variance parameter more closely than they would a Normal's log sd.
        root = np.eye(self._size - self._count) / np.sqrt(2 * self._model.weights.sum())
        self._change_coordinates(np.tile(phi, (CHAINS, 1, 1)), root)

        windows = _WINDOWS + _FURTHER_WINDOWS
        for done, length in enumerate(windows, start=1):
            kept = self.run(length)
            if not np.isfinite([point.log_density for point in self._points]).all():
                return False
            growth = self.tune(kept)
            tick(sum(windows[:done]) / sum(windows))
            if done >= len(_WINDOWS) and growth < 1.15 and self._duration < 1.5 * _LEAST_DURATION:
                break
        return self.step_size * _MAX_STEPS >= _LEAST_DURATION

    def run(self, length: int, thinning: int = 1, tick: Tick | None = None) -> Kept:
        """Advance every chain until it has `length` draws, at one in so many sweeps."""
        effects = [np.empty((factor.size, CHAINS, length, factor.count)) for factor in self._model.factors]
        phi, gradient = np.empty((2, CHAINS, length, self._size))
        kept, total = Kept(phi, gradient, np.empty((CHAINS, length, 2)), effects), length * thinning
        # Each call is held to a fraction of a second, so that Ctrl-C is heard.
        cost = (len(self._model.x) + 2000) * min(_MAX_STEPS, 1 + self._duration / self.step_size)
        at_once = int(np.clip(5e6 / cost, 1, self._capacity))
        for start in range(0, total, at_once):
            sweeps = np.arange(start, min(start + at_once, total))
            list(in_threads(partial(self._advance, kept, sweeps, thinning), range(CHAINS)))
            if tick:
                tick((sweeps[-1] + 1) / total)
        return kept

    def as_sample(self, kept: Kept, thinning: int) -> Sample:
        """The draws of φ, with what the user is told of the sampler."""
        divergences = _divergences(kept)
        statistics = {
            "acceptance": float(_acceptances(kept)[1]),
            "divergences": divergences,
            "step_size": self.step_size,
            "thinning": thinning,
        }
        warning = (
            f"{divergences} of {len(_pooled(kept.phi))} Hamiltonian paths diverged, even with small steps, so part of "
            'the posterior may be missed. Try tighter priors, or engine="nuts".'
        )
        return Sample(kept.phi, "hmc", statistics, (warning,) if divergences else ())

    def tune(self, kept: Kept) -> float:
        """Suit the settings and the coordinates to these sweeps. Gives the ratio in which the paths have grown."""
        length, count, before = kept.phi.shape[1], self._count, self._duration
        of_ridges, of_paths = _acceptances(kept)
        self.step_size = min(_MAX_STEP_SIZE, self.step_size * _step_ratio(of_paths, _PATH_ACCEPTANCE))
        self._angle = min(math.pi / 2, self._angle * _step_ratio(of_ridges, _RIDGE_ACCEPTANCE))

        phi = kept.phi[:, length // 5 :]
        t = self._tuning.transform.inverse(phi)[..., count:]
        gradients = _pooled(kept.gradient[:, length // 5 :, count:])
        root = self._tuning.root[count:, count:]
        if (t.std(axis=(0, 1)) * gradients.std(axis=0) > 0).all():
            root = _inverse_mass_root(_pooled(t), gradients, is_dense=length >= _LONG_WINDOW)
            if length >= _LONG_WINDOW:
                longest = _MAX_STEPS * self.step_size / 2
                self._duration = max(_LEAST_DURATION, min(before * _duration_ratio(t), longest))

        # A few draws from all the chains suffice, and each takes as much memory as a column of the table.
        draws = min(len(gradients), max(CHAINS, block_size(len(self._model.x), 2**17, 64)))
        chains, sweeps = np.arange(draws) % CHAINS, np.linspace(length - 1, length // 4, draws).astype(int)
        self._expand(kept.phi[chains, sweeps], [own[:, chains, sweeps] for own in kept.effects])
        self._change_coordinates(phi, root)
        return self._duration / before

    def _advance(self, kept: Kept, sweeps: np.ndarray, thinning: int, chain: int) -> None:
        """Make these sweeps of one chain, and write their draws into `kept`."""
        noise, count = self._noise(self._rngs[chain], sweeps.size), np.array(sweeps.size)
        self._points[chain], new = advance(self._density, self._tuning, self._points[chain], noise, count)
        which = np.flatnonzero(sweeps % thinning == thinning - 1)
        places = sweeps[which] // thinning
        kept.phi[chain, places] = new.phi[which]
        kept.gradient[chain, places] = new.gradient[which]
        kept.log_ratios[chain, places] = new.log_ratios[which]
        for whole, part in zip(kept.effects, new.effects, strict=True):
            whole[:, chain][:, places] = part[which].swapaxes(0, 1)

    def _noise(self, rng: np.random.Generator, count: int) -> Noise:
        """The random numbers of so many sweeps, in arrays of the one length that is compiled."""
        capacity = self._capacity

        def normals(size: int) -> np.ndarray:
            values = np.zeros((capacity, size))
            rng.standard_normal(out=values[:count])
            return values

        ridge, momentum = normals(len(self._ridges.curvature)), normals(self._points[0].position.size)
        transfers = [normals(transfer.count) for transfer in self._transfers]
        # A few steps are much shorter than the rest, and those reach the narrow parts of the posterior.
        step_size = 1.15 * self.step_size * np.exp(-rng.exponential(0.18, capacity))
        # Paths of many lengths cannot all bring a parameter back to where it was.
        duration = _LEAST_DURATION + (self._duration - _LEAST_DURATION) * rng.uniform(0, 2, capacity)
        steps = np.clip(duration / step_size + rng.random(capacity), 1, _MAX_STEPS).astype(int)
        return Noise(ridge, transfers, momentum, rng.standard_exponential((capacity, 2)), step_size, steps)

    def _expand(self, phi: np.ndarray, effects: Effects) -> bool:
        """Fit the white effects and the ridges to these draws. False, with no change, if they cannot be."""
        model, count, points = self._model, self._count, self._model.coordinates.at(phi)
        rows = Expansion.at(model, points, effects)
        if not np.isfinite(rows.score + rows.curvature).all():
            return False
        try:
            ridges = Ridges.of(model, rows, phi, points)
            self._coefficient_root = np.linalg.cholesky(np.linalg.inv(ridges.curvature[:count, :count]))
        except np.linalg.LinAlgError:
            return False
        self._hierarchies, self._ridges = on_device((Hierarchy.all_of(model, rows), ridges))
        return True

    def _change_coordinates(self, phi: np.ndarray, variance_root: np.ndarray) -> None:
        """Go on from the last of these draws, in coordinates that suit them."""
        # The first windows are too short to reach the posterior for sure, or to show whether an sd may be 0.
        has_few = phi.shape[1] < 8
        transform = SdTransform.of(self._model.coordinates, _pooled(phi), 1.4 if has_few else 0.02)
        # The ridges move the coefficients far, so the paths move them a little less than they could.
        root = block_diag(0.8 * self._coefficient_root, variance_root)
        self._tuning = Tuning(
            self._hierarchies, self._ridges, self._transfers, transform, root, self._angle, np.bool_(has_few)
        )
        for chain, t in enumerate(transform.inverse(phi[:, -1])):
            position = np.append(t, self._points[chain].position[self._size :])
            self._points[chain] = self._points[chain]._replace(position=position, log_density=-np.inf)


def _pooled(by_chain: np.ndarray) -> np.ndarray:
    return by_chain.reshape(-1, by_chain.shape[2])


def _acceptances(kept: Kept) -> np.ndarray:
    """The mean chance of acceptance of the move along the ridges, and that of the path."""
    return np.exp(np.minimum(kept.log_ratios, 0)).mean(axis=(0, 1))


def _divergences(kept: Kept) -> int:
    return int(np.sum(kept.log_ratios[..., 1] < _DIVERGENT))


def _step_ratio(acceptance: float, wanted: float) -> float:
    """The ratio in which to change a step. The acceptance is 2 Φ(−s / 2), and s grows about as the step cubed."""
    ratio = np.cbrt(ndtri(wanted / 2) / ndtri(min(acceptance, 0.999) / 2))
    return float(np.clip(ratio, 0.3, 1.5))


def _duration_ratio(t: np.ndarray) -> float:
    """The ratio in which to lengthen the paths, from draws shaped (chains, sweeps, parameters).

    A path turns a parameter by an angle in proportion to its length, and the angle's cosine is the autocorrelation.
    """
    autocorrelations = 1 - np.mean(np.diff(t, axis=1) ** 2, axis=(0, 1)) / (2 * t.var(axis=(0, 1)))
    turn = np.arccos(max(autocorrelations.max(), -1))
    return float(np.clip(_TURN / turn, 0.7, 2.5))


def _inverse_mass_root(t: np.ndarray, gradients: np.ndarray, *, is_dense: bool) -> np.ndarray:
    """The root of an inverse mass matrix, from draws and the gradients at them, both shaped (draws, parameters)."""
    if not is_dense:
        # For a Normal this is its sd, even from draws that are still far from it.
        return np.diag(np.sqrt(t.std(axis=0) / gradients.std(axis=0)))
    # The gradients' covariance is the mean curvature. It is shrunk towards its diagonal.
    count, size = gradients.shape
    covariance, shrinkage = np.atleast_2d(np.cov(gradients.T)), 3 * size / (3 * size + count)
    mass = (1 - shrinkage) * covariance + shrinkage * np.diag(np.diag(covariance))
    return np.linalg.cholesky(np.linalg.inv(mass))
