# ideas.py
from dataclasses import dataclass, replace

from simgrl_jax.agents.losses import Plain, twin_error


@dataclass(frozen=True)
class Agreement(Plain):
    """SVEA's loss, plus a penalty on the gap between the two views' values."""

    weight: float

    def __call__(self, critic, step, target):
        networks, batch = step.networks, step.batch

        def values(frames):
            return networks.q(critic, networks.encode(critic.trunk, frames), batch.action)

        clean, strong = values(batch.observation), values(step.strong_view())
        svea = (twin_error(clean, target) + twin_error(strong, target)) / 2
        return svea + self.weight * twin_error(strong, clean)


def agreement(algorithm, settings):
    return replace(algorithm, critic_loss=Agreement(weight=1.0))
