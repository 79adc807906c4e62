"""The update of every algorithm: the critic, then at the learner's interval the actor, target and auxiliary task."""

import dataclasses

import jax

from simgrl_jax.agents.metrics import merge_metrics, name_loss_output
from simgrl_jax.agents.parts import AgentState, Algorithm, Metrics, SamplingContext, UpdateContext, UpdateRandomness
from simgrl_jax.errors import Refusal
from simgrl_jax.networks.encoder_variables import COLLECTIONS, Params, get_constant_names, get_own_optimizers
from simgrl_jax.networks.networks import Critic, Networks
from simgrl_jax.pytrees import flatten_with_paths
from simgrl_jax.replay.buffer import Batch


def initialize_agent(
    algorithm: Algorithm, networks: Networks, critic: Critic, actor: Params, key: jax.Array
) -> AgentState:
    """An agent that starts from these variables. `key` initializes the auxiliary task's."""
    agent = algorithm.learner.init(networks, critic, actor)
    if algorithm.auxiliary:
        agent = agent._replace(auxiliary=algorithm.auxiliary.init(key, networks, critic))
    for path, leaf in flatten_with_paths(agent).items():
        if jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key):
            raise Refusal(f"The state {path} is a PRNG key, which a checkpoint cannot store. Use step.dropout(name).")
    return agent


def prepare_batch(key: jax.Array, context: SamplingContext, *, updates_actor: bool) -> tuple[Batch, UpdateRandomness]:
    """Applies the weak augmentation to `context.batch`, and samples all other random values of an update."""
    algorithm, keys = context.algorithm, jax.random.split(key, 5)
    batch = context.batch._replace(
        observation=context.apply_weak(keys[0], context.batch.observation),
        next_observation=context.apply_weak(keys[1], context.batch.next_observation),
    )
    context = context._replace(batch=batch)
    next_noise, actor_noise = jax.random.normal(keys[2], (2, *batch.action.shape))
    actor_key, auxiliary_key, dropout_key = jax.random.split(jax.random.fold_in(key, len(keys)), 3)
    return batch, UpdateRandomness(
        next_noise,
        actor_noise,
        dropout_key,
        strong=context.draw_strong(keys[3]) if algorithm.strong else None,
        critic=algorithm.critic_loss.draw(keys[4], context),
        actor=algorithm.actor_loss.draw(actor_key, context) if updates_actor else None,
        auxiliary=algorithm.auxiliary.draw(auxiliary_key, context) if updates_actor and algorithm.auxiliary else None,
    )


def update_agent(step: UpdateContext, *, updates_actor: bool) -> tuple[AgentState, Metrics]:
    """One update of `step.initial_state`. `updates_actor` is static."""
    step = step._replace(networks=dataclasses.replace(step.networks, training_key=step.dropout("encoder")))
    algorithm, agent, networks = step.algorithm, step.initial_state, step.networks
    learner, observation = algorithm.learner, step.batch.observation

    target = learner.compute_target(agent, step)
    loss, gradient = algorithm.critic_loss.gradient(agent.critic, step, target)
    agent = _restore_constants(networks, learner.update_critic(agent, step, gradient), agent.critic.trunk)
    metrics = [name_loss_output("critic_loss", loss), {"target_q": target.mean()}]

    if updates_actor:
        # XLA removes this pass for an encoder without state or metrics.
        trunk, encoder_metrics = networks.update_encoder_state(agent.critic.trunk, observation)
        # One pass of the updated encoder serves the actor, the critic that evaluates it, and the auxiliary task.
        clean = networks.encode_guided(agent.critic.trunk, observation)
        agent = agent._replace(critic=agent.critic._replace(trunk=trunk))
        agent, actor_metrics = learner.update_actor(agent, step, clean.features)
        agent = learner.update_target(agent, step)
        metrics += [actor_metrics, *encoder_metrics]
        if algorithm.auxiliary:
            agent, loss = algorithm.auxiliary.update(agent, step, clean)
            agent = _restore_constants(networks, agent, trunk)
            metrics.append(name_loss_output("auxiliary_loss", loss))

    agent = _copy_shared_variables(networks, agent)
    return agent, merge_metrics(*metrics, *_compute_component_metrics(agent, step, updates_actor))


def _restore_constants(networks: Networks, agent: AgentState, trunk: Params) -> AgentState:
    """Resets the encoder's state and frozen parameters to those of `trunk`. Weight decay would change them."""
    return agent._replace(critic=_copy_trunk_entries(trunk, agent.critic, get_constant_names(networks.encoder)))


def _copy_shared_variables(networks: Networks, agent: AgentState) -> AgentState:
    """The encoder's state, and its parameters that are frozen or have their own optimizer, have no moving average."""
    names = {COLLECTIONS, *get_own_optimizers(networks.encoder)}
    return agent._replace(target=_copy_trunk_entries(agent.critic.trunk, agent.target, names))


def _copy_trunk_entries(source: Params, destination: Critic, names: set[str]) -> Critic:
    return destination._replace(trunk=destination.trunk | {name: source[name] for name in names & source.keys()})


def _compute_component_metrics(agent: AgentState, step: UpdateContext, updates_actor: bool) -> list[Metrics]:
    # Without an actor update, the other components have no random parameters in `step.draws`.
    names = ["learner", "weak", "strong", "critic_loss", "preprocessor"]
    names += ["actor_loss", "auxiliary"] if updates_actor else []
    components = (getattr(step.algorithm, name) for name in names)
    return [each.compute_metrics(agent, step) for each in components if hasattr(each, "compute_metrics")]
