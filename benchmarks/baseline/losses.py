"""The losses of SimGRL (Song et al., 2024) and SGQN (Bertoin et al., 2022). They are deterministic."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import augment
from benchmarks.baseline.networks import Critic, Networks

DISCOUNT = 0.99


class Batch(NamedTuple):
    """Shifted transitions, and all other random samples of one update."""

    observation: Tensor  # [B, T, 3, H, W] in 0..255
    action: Tensor  # [B, A]
    reward: Tensor  # [B]
    next_observation: Tensor  # [B, T, 3, H, W] in 0..255
    not_done: Tensor  # [B]
    next_noise: Tensor  # [B, A]
    actor_noise: Tensor  # [B, A]
    overlay_image: Tensor  # [B, 3, H', W'] in 0..255
    overlay_velocity: Tensor | None = None  # SimGRL only: [B, 2]
    mask_fill: Tensor | None = None  # SGQN only: a scalar in 0..255


def _compute_target_q(networks: Networks, batch: Batch) -> Tensor:
    """Returns the [B] soft Bellman targets."""
    with torch.no_grad():
        action, log_prob = networks.actor.sample(networks.critic.trunk(batch.next_observation), batch.next_noise)
        value = networks.target(batch.next_observation, action).amin(dim=0) - networks.log_alpha.exp() * log_prob
        return batch.reward + DISCOUNT * batch.not_done * value


def _compute_q_for_both_views(critic: Critic, batch: Batch, view: Tensor, share_trunk: bool) -> tuple[Tensor, Tensor]:
    """Returns the [2, B] Q values of the clean observations and of another view of them."""
    if not share_trunk:
        return critic(batch.observation, batch.action), critic(view, batch.action)
    clean_q, view_q = critic(torch.cat([batch.observation.float(), view]), batch.action.repeat(2, 1)).chunk(2, dim=1)
    return clean_q, view_q


def _compute_squared_error(q: Tensor, target: Tensor) -> Tensor:
    """Returns the mean squared error over the batch, summed over the heads."""
    return (q - target).square().mean(dim=1).sum()


def compute_simgrl_critic_loss(networks: Networks, batch: Batch, share_trunk: bool) -> Tensor:
    """Returns SVEA's loss with the shifted overlay. With `share_trunk`, both views are evaluated in one batch."""
    assert batch.overlay_velocity is not None
    target = _compute_target_q(networks, batch)
    overlaid = augment.shifted_overlay(batch.observation, batch.overlay_image, batch.overlay_velocity)
    clean_q, overlaid_q = _compute_q_for_both_views(networks.critic, batch, overlaid, share_trunk)
    return 0.5 * (_compute_squared_error(clean_q, target) + _compute_squared_error(overlaid_q, target))


def compute_sgqn_critic_loss(networks: Networks, batch: Batch, mask: Tensor, share_trunk: bool) -> Tensor:
    """Returns the Bellman loss plus a Q consistency loss, with pixels outside [B, T, 1, H, W] `mask` filled."""
    assert batch.mask_fill is not None
    target = _compute_target_q(networks, batch)
    masked = torch.where(mask, batch.observation.float(), batch.mask_fill)
    clean_q, masked_q = _compute_q_for_both_views(networks.critic, batch, masked, share_trunk)
    return _compute_squared_error(clean_q, target) + 0.5 * _compute_squared_error(clean_q, masked_q)


def compute_actor_and_alpha_losses(
    networks: Networks, batch: Batch, features: Tensor | None, share_trunk: bool
) -> tuple[Tensor, Tensor]:
    """Returns the actor's loss and the temperature's. The caller freezes the critic.

    Args:
        features: The trunk's output for the batch's observations, if an earlier pass has computed it.
        share_trunk: Whether the critic reuses the actor's features. If not, it runs the trunk again.
    """
    critic, alpha = networks.critic, networks.log_alpha.exp()
    if features is None:
        features = critic.trunk(batch.observation)
    action, log_prob = networks.actor.sample(features, batch.actor_noise)
    q = critic.compute_q_values(features, action) if share_trunk else critic(batch.observation, action)
    actor_loss = (alpha.detach() * log_prob - torch.minimum(q[0], q[1])).mean()
    return actor_loss, (alpha * (action.shape[1] - log_prob.detach())).mean()


def compute_mask_prediction_loss(networks: Networks, batch: Batch, mask: Tensor) -> Tensor:
    """Returns SGQN's loss for predicting the clean observation's [B, T, 1, H, W] `mask` from an overlaid one."""
    assert networks.decoder is not None
    features = networks.critic.trunk(augment.overlay(batch.observation, batch.overlay_image))
    logits = networks.decoder(networks.critic.embed_state_action(features, batch.action))
    return functional.binary_cross_entropy_with_logits(logits, mask.float().expand_as(logits))
