"""Turn a loss that is estimated by simulation into a smooth function with little noise.

A simulator that is smooth in its parameters is run at fixed keys and differentiated. Any other is run afresh
at many parameters, and a polynomial is fitted to the losses. Either way the noise that is left is measured.
None of it depends on the fit's seed, so a saved fit finds the same loss again.
"""

from dataclasses import replace

import numpy as np

from postbayes._engines.runtime.progress import Progress
from postbayes._engines.runtime.record import Record
from postbayes._models.problem import Pilot
from postbayes._objective.simulation import emulation, freezing, starts
from postbayes._objective.simulation.runs import Settled, Simulations

_MOST_NOISE = 0.35


def settle(
    simulations: Simulations, pilot: Pilot, rate: float | None, progress: Progress, record: Record
) -> Settled:
    """Find the data, choose the method and the number of simulations, and report what noise is left.

    Args:
        simulations: The problem and its simulated loss.
        pilot: A robust start, unless the problem has only its prior to start from.
        rate: The learning rate if it is fixed, which decides the width that the noise is compared with.
        progress: Shows the stages.
        record: Takes the choices and the doubts.
    """
    progress.stage("Searching by simulation")
    pilot, root = starts.located(simulations, pilot)
    found = freezing.attempt(simulations, pilot, root, rate)
    if isinstance(found, str):
        record.note(f"No gradients are used, since {found}. The loss is a polynomial fitted to simulations.")
        found = emulation.emulate(simulations, pilot, root, rate, progress, record)

    record.choose(simulation={"method": found.method, "simulations": found.count, "noise": found.share})
    text = f"Simulation noise moves the posterior's centre by about {found.share:.2g} of its sd."
    is_small = found.share <= _MOST_NOISE
    record.assess("simulation noise", found.share, "pass" if is_small else "warn", text)
    if is_small:
        record.note(text)
    else:
        allowance = (
            "The sandwich allows for it, by wider intervals"
            if rate is None
            else "Intervals do not allow for it"
        )
        record.warn(f"{text} {allowance}. Fewer numbers a row, or a wider bandwidth, would lessen it.")
    return replace(found, noise=np.nan_to_num(found.noise))
