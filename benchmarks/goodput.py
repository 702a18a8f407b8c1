"""A simulation of the share of a large job's time that is useful, from what a fault and a save cost."""

import math
import random
from dataclasses import dataclass

# Llama 3's 419 unexpected interruptions in 54 days.
SECONDS_BETWEEN_FAULTS = 3.1 * 3600
FAULTS = 100_000


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    recoveries: list[float]
    """From a fault to the next step. Each fault takes one of these at random."""
    stall: float
    """Of training, for each save."""
    added: float = 0
    """To each recovery, such as for loading a large model."""
    hang_share: float = 0
    """Of the faults: those that show only when `hang_timeout` has passed."""
    hang_timeout: float = 600

    @property
    def interval(self):
        """Between saves, by Young's rule."""
        return math.sqrt(2 * self.stall * SECONDS_BETWEEN_FAULTS)


def goodput(costs):
    """Faults come at random. Each undoes the work since the last save."""
    dice = random.Random(0)
    useful = total = 0.0
    for _ in range(FAULTS):
        running = dice.expovariate(1 / SECONDS_BETWEEN_FAULTS)
        useful += running // (costs.interval + costs.stall) * costs.interval
        unnoticed = costs.hang_timeout * (dice.random() < costs.hang_share)
        total += running + unnoticed + dice.choice(costs.recoveries) + costs.added
    return useful / total


def report(recoveries, stall, agreeing):
    """`agreeing` is how long many nodes take to decide on a restart."""
    measured = [seconds + agreeing for seconds in recoveries]
    cases = {
        "these costs alone": Costs(measured, stall),
        "a stall of 2 s, and 2 minutes more to start": Costs(measured, 2, added=120),
        "the same, with one fault in ten a hang": Costs(measured, 2, added=120, hang_share=0.1),
    }
    for name, costs in cases.items():
        print(f"Goodput with {name}: {goodput(costs):.1%}, saving every {costs.interval:.0f} s; the aim is 99%")
