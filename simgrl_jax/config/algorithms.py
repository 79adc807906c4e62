"""The registry of built-in algorithms, in the order of a report's columns."""

import dataclasses
from typing import Literal

from simgrl_jax.config.algorithm_spec import AlgorithmSpec, ComponentChoices, Defaults
from simgrl_jax.config.fields import MIN_POSITIVE, define_setting

_SAC = ("temperature_learning_rate", "initial_temperature", "trunk_target_rate")
_DRQ = (*_SAC, "shift", "clean_weight")
_OVERLAY = ComponentChoices(strong_augmentation="overlay")


@dataclasses.dataclass(frozen=True)
class SveaSettings:
    svea_augmentation: Literal["overlay", "convolution"] = define_setting("overlay", "The strong augmentation.")


@dataclasses.dataclass(frozen=True)
class TldaSettings:
    tlda_grid: int = define_setting(12, "Grid points per axis. Each point costs a forward pass.", 2, 64)


@dataclasses.dataclass(frozen=True)
class SgqnSettings:
    sgqn_quantile: float = define_setting(
        0.95, "Fraction of pixels that are masked out.", 0, 1, domain_defaults={"ball_in_cup": 0.98, "cartpole": 0.98}
    )


@dataclasses.dataclass(frozen=True)
class Drqv2Settings:
    drqv2_initial_noise: float = define_setting(1.0, "Initial standard deviation of the action noise.", 0, 10)
    drqv2_final_noise: float = define_setting(0.1, "Its final value.", 0, 10)
    drqv2_noise_updates: int = define_setting(50_000, "Updates over which it falls linearly.")
    drqv2_noise_clip: float = define_setting(0.3, "Limit of the noise in the target and the actor's loss.", 0, 10)


@dataclasses.dataclass(frozen=True)
class MadiSettings:
    madi_filters: int = define_setting(32, "Filters of the masker's two hidden layers.", 1, 1024)
    madi_downsampling: int = define_setting(1, "Factor by which the masker's resolution is below the frames'.", 1, 16)
    madi_learning_rate: float = define_setting(1e-3, "Adam's learning rate for the masker.", MIN_POSITIVE)


_SIMGRL = AlgorithmSpec(
    name="simgrl",
    display_name="SimGRL",
    paper="Song et al., NeurIPS 2024",
    builder="simgrl_jax.agents.algorithms.simgrl:make_algorithm",
    color="#d55e00",
    settings=_DRQ,
    components=ComponentChoices("feature", "shifted_overlay"),
)

# The colors of sac, drq, svea, sgqn and the simgrl variants are Okabe and Ito's colorblind-safe palette.
_SPECS = (
    AlgorithmSpec(
        name="sac",
        display_name="SAC",
        paper="Haarnoja et al., 2018",
        builder="simgrl_jax.agents.algorithms.sac:make_algorithm",
        color="#000000",
        settings=(*_SAC, "clean_weight"),
    ),
    AlgorithmSpec(
        name="rad",
        display_name="RAD",
        paper="Laskin et al., 2020",
        builder="simgrl_jax.agents.algorithms.rad:make_algorithm",
        color="#999999",
        settings=(*_SAC, "crop_margin", "clean_weight"),
    ),
    AlgorithmSpec(
        name="drq",
        display_name="DrQ",
        paper="Kostrikov et al., 2021",
        builder="simgrl_jax.agents.algorithms.drq:make_algorithm",
        color="#56b4e9",
        settings=_DRQ,
    ),
    AlgorithmSpec(
        name="drqv2",
        display_name="DrQ-v2",
        paper="Yarats et al., 2021",
        builder="simgrl_jax.agents.algorithms.drqv2:make_algorithm",
        color="#117733",
        settings=("shift", "clean_weight"),
        own_settings=Drqv2Settings,
        defaults=(
            Defaults(("debug",), {"drqv2_noise_updates": 100}),
            # With the preset's rates and warm-up updates, the return on cartpole_swingup stays near 100.
            Defaults(
                ("small",),
                {"actor_learning_rate": 1e-4, "critic_learning_rate": 3e-4, "warmup_updates": 0}
                | {"drqv2_noise_updates": 10_000, "drqv2_final_noise": 0.2},
            ),
            # The authors' settings, except for the action repeat and the budget, which are the benchmark's.
            Defaults(
                ("full", "paper"),
                {"layers": 4, "projection": 50, "batch_size": 256, "n_step": 3}
                | {"critic_learning_rate": 1e-4, "actor_learning_rate": 1e-4}
                | {"updates_per_step": 0.5, "warmup_steps": 2000, "warmup_updates": 0},
            ),
            Defaults(("full", "paper"), {"batch_size": 512, "n_step": 1}, tasks=("walker_walk", "walker_stand")),
            Defaults(("full", "paper"), {"drqv2_noise_updates": 250_000}, tasks=("cheetah_run",)),
        ),
    ),
    AlgorithmSpec(
        name="soda",
        display_name="SODA",
        paper="Hansen and Wang, ICRA 2021",
        builder="simgrl_jax.agents.soda:make_algorithm",
        color="#882255",
        settings=(*_SAC, "crop_margin", "auxiliary_learning_rate", "auxiliary_batch_size"),
        components=_OVERLAY,
    ),
    AlgorithmSpec(
        name="svea",
        display_name="SVEA",
        paper="Hansen, Su and Wang, 2021",
        builder="simgrl_jax.agents.algorithms.svea:make_algorithm",
        color="#0072b2",
        settings=_DRQ,
        components=_OVERLAY,
        own_settings=SveaSettings,
        strong_augmentation_setting="svea_augmentation",
    ),
    AlgorithmSpec(
        name="tlda",
        display_name="TLDA",
        paper="Yuan et al., IJCAI 2022",
        builder="simgrl_jax.agents.algorithms.tlda:make_algorithm",
        color="#999933",
        settings=_DRQ,
        components=_OVERLAY,
        own_settings=TldaSettings,
        defaults=(Defaults(("debug",), {"tlda_grid": 3}), Defaults(("small",), {"tlda_grid": 4})),
    ),
    AlgorithmSpec(
        name="sgqn",
        display_name="SGQN",
        paper="Bertoin et al., NeurIPS 2022",
        builder="simgrl_jax.agents.algorithms.sgqn:make_algorithm",
        color="#009e73",
        settings=(*_SAC, "shift", "auxiliary_learning_rate"),
        components=_OVERLAY,
        own_settings=SgqnSettings,
        uses_attribution=True,
    ),
    AlgorithmSpec(
        name="ear",
        display_name="EAR",
        paper="Choi et al., ICCV 2023",
        builder="simgrl_jax.agents.algorithms.ear:make_algorithm",
        color="#332288",
        settings=(*_SAC, "crop_margin", "auxiliary_learning_rate"),
        components=ComponentChoices("image", "ear_mix", "ear"),
        # Actor and critic have different separators, and dropout needs a larger feature map. At the default learning
        # rate, the auxiliary loss drives most channels of so small a trunk to zero.
        defaults=(Defaults(("small",), {"shared_projection": False, "layers": 3, "auxiliary_learning_rate": 1e-5}),),
        batch_multiple=2,
        is_interpretation=True,
    ),
    AlgorithmSpec(
        name="cg2a",
        display_name="CG2A",
        paper="Liu et al., ICCV 2023",
        builder="simgrl_jax.agents.algorithms.cg2a:make_algorithm",
        color="#8c510a",
        # One additional view is an overlay, whatever the strong augmentation.
        settings=(*_SAC, "shift", "overlay", "overlay_bank", "overlay_refresh"),
        components=_OVERLAY,
        is_interpretation=True,
    ),
    AlgorithmSpec(
        name="sada",
        display_name="SADA",
        paper="Almuzairee, Hansen and Christensen, 2024",
        builder="simgrl_jax.agents.algorithms.sada:make_algorithm",
        color="#44aa99",
        settings=_DRQ,
        components=ComponentChoices("image", "sada_mix", "sada"),
    ),
    AlgorithmSpec(
        name="madi",
        display_name="MaDi",
        paper="Grooten et al., AAMAS 2024",
        builder="simgrl_jax.agents.algorithms.madi:make_algorithm",
        color="#aa4499",
        settings=_DRQ,
        components=_OVERLAY,
        own_settings=MadiSettings,
        # At full resolution, the masker would cost many times as much as a small trunk.
        defaults=(Defaults(("debug", "small"), {"madi_filters": 8, "madi_downsampling": 4}),),
    ),
    dataclasses.replace(
        _SIMGRL,
        name="simgrl_s",
        display_name="SimGRL-S",
        color="#cc79a7",
        components=ComponentChoices("image", "shifted_overlay"),
    ),
    dataclasses.replace(
        _SIMGRL,
        name="simgrl_f",
        display_name="SimGRL-F",
        color="#e69f00",
        components=ComponentChoices("feature", "overlay"),
    ),
    _SIMGRL,
)

ALGORITHMS = {spec.name: spec for spec in _SPECS}
INTERPRETATIONS = tuple(spec.name for spec in _SPECS if spec.is_interpretation)
