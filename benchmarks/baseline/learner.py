"""One update of an agent's parameters from a batch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.baseline import attribution, losses
from benchmarks.baseline.losses import Batch
from benchmarks.baseline.networks import Networks

HEAD_TARGET_TAU = 0.01
ENCODER_TARGET_TAU = 0.05


def maybe_compile[**Arguments, Result](
    enabled: bool, function: Callable[Arguments, Result]
) -> Callable[Arguments, Result]:
    """Compiles `function` for fixed shapes if `enabled`. Otherwise returns it unchanged."""
    if not enabled:
        return function
    # Each algorithm, precision and batch size in a process is a recompilation. Past the limit, PyTorch runs eagerly.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, dynamic=False)


@contextlib.contextmanager
def _freeze_parameters(module: nn.Module) -> Iterator[None]:
    """Disables the gradients of `module`'s parameters, which a compiled backward pass computes even if unused."""
    module.requires_grad_(False)
    try:
        yield
    finally:
        module.requires_grad_(True)


def _apply_gradients(loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


class Learner:
    """Updates `networks` in place: by SGQN if they have a decoder, else by SimGRL.

    An update never synchronizes with the device, so a CUDA graph can capture the tuned variant.
    """

    def __init__(self, networks: Networks, *, tuned: bool, compile: bool = False) -> None:
        self.networks, self._tuned = networks, tuned
        critic = networks.critic
        self.critic_optimizer = self._make_adam(critic.parameters(), 1e-3)
        self.actor_optimizer = self._make_adam(networks.actor.parameters(), 1e-3)
        self._alpha_optimizer = self._make_adam([networks.log_alpha], 1e-4, beta1=0.5)
        if networks.decoder is not None:
            auxiliary_modules = nn.ModuleList([critic.trunk, critic.projection, networks.decoder])
            self._auxiliary_optimizer = self._make_adam(auxiliary_modules.parameters(), 3e-4)

        self._compute_simgrl_critic_loss = maybe_compile(compile, losses.compute_simgrl_critic_loss)
        self._compute_sgqn_critic_loss = maybe_compile(compile, losses.compute_sgqn_critic_loss)
        self._compute_actor_and_alpha_losses = maybe_compile(compile, losses.compute_actor_and_alpha_losses)
        self._compute_mask_prediction_loss = maybe_compile(compile, losses.compute_mask_prediction_loss)
        self._compute_guided_q = maybe_compile(compile, attribution.compute_guided_q)
        self._compute_attribution_mask = maybe_compile(compile, attribution.compute_attribution_mask)

    def _make_adam(self, parameters: Iterable[Tensor], learning_rate: float, beta1: float = 0.9) -> torch.optim.Adam:
        make_optimizer = functools.partial(torch.optim.Adam, parameters, learning_rate, (beta1, 0.999))
        return (
            make_optimizer(fused=True, capturable=self.networks.log_alpha.is_cuda) if self._tuned else make_optimizer()
        )

    def update(self, batch: Batch, *, is_even_update: bool) -> dict[str, Tensor]:
        """Runs one update, and returns its losses as scalars on the device."""
        networks, is_sgqn = self.networks, self.networks.decoder is not None
        if is_sgqn:
            mask, _ = self._compute_mask_and_features(batch)
            critic_loss = self._compute_sgqn_critic_loss(networks, batch, mask, self._tuned)
        else:
            critic_loss = self._compute_simgrl_critic_loss(networks, batch, self._tuned)
        _apply_gradients(critic_loss, self.critic_optimizer)
        results = {"critic": critic_loss}

        features = None
        # The authors' code computes the second mask in odd updates too, and discards it.
        if is_sgqn and (is_even_update or not self._tuned):
            mask, features = self._compute_mask_and_features(batch)
        if is_even_update:
            with _freeze_parameters(networks.critic):
                results["actor"], results["alpha"] = self._compute_actor_and_alpha_losses(
                    networks, batch, features if self._tuned else None, self._tuned
                )
                _apply_gradients(results["actor"] + results["alpha"], self.actor_optimizer, self._alpha_optimizer)
            self._update_target()
            if is_sgqn:
                results["auxiliary"] = self._compute_mask_prediction_loss(networks, batch, mask)
                _apply_gradients(results["auxiliary"], self._auxiliary_optimizer)
        return {name: loss.detach() for name, loss in results.items()}

    def compute_attribution(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the attribution of the observations, in their shape, and their trunk features."""
        pixels = batch.observation.detach().float().requires_grad_()
        with _freeze_parameters(self.networks.critic):
            q, features = self._compute_guided_q(self.networks.critic, pixels, batch.action)
            return torch.autograd.grad(q, pixels)[0], features

    def _compute_mask_and_features(self, batch: Batch) -> tuple[Tensor, Tensor]:
        gradient, features = self.compute_attribution(batch)
        return self._compute_attribution_mask(gradient), features

    def _update_target(self) -> None:
        critic, target = self.networks.critic, self.networks.target
        with torch.no_grad():
            for online_module, target_module, tau in (
                (critic.heads, target.heads, HEAD_TARGET_TAU),
                (critic.trunk, target.trunk, ENCODER_TARGET_TAU),
                (critic.projection, target.projection, ENCODER_TARGET_TAU),
            ):
                if self._tuned:
                    torch._foreach_lerp_(list(target_module.parameters()), list(online_module.parameters()), tau)
                else:
                    for target_parameter, online_parameter in zip(
                        target_module.parameters(), online_module.parameters(), strict=True
                    ):
                        target_parameter.copy_(tau * online_parameter + (1 - tau) * target_parameter)
