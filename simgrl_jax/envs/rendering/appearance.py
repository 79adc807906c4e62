"""Applies a mode's colors to a compiled dm_control model, by writing to its textures."""

import mujoco
import numpy as np
from dm_control.mujoco import Physics
from dm_control.suite import common

from simgrl_jax.envs.modes import Mode, Seed
from simgrl_jax.envs.rendering.chroma_key import GREEN

# The seed of each mode's table of settings, and the standard deviation of its colors around the defaults.
COLOR_MODES = {"color_easy": (0, 0.1), "color_hard": (1, 0.2)}
_COLOR_SETTING_COUNT = 100
_DEFAULT_COLORS = np.array([(0.1, 0.2, 0.3), (0.7, 0.5, 0.3), (0.4, 0.6, 0.8)])  # Floor, body, sky.


def apply_green_screen(physics: Physics, mode: Mode) -> None:
    """Fills the keyed textures of `mode` with green. The GL context must not exist yet."""
    for name in mode.keyed_textures:
        get_texels(physics.model.ptr, name)[:] = GREEN


def sample_episode_colors(mode_name: str, seed: Seed, episode: int) -> np.ndarray:
    """The floor, body and sky colors, (3, 3) RGB in [0, 1], of an episode counted from 1."""
    table_seed, color_std = COLOR_MODES[mode_name]
    noise = np.random.RandomState(table_seed).standard_normal((_COLOR_SETTING_COUNT, 3, 3))
    setting_index = np.random.RandomState(seed).randint(_COLOR_SETTING_COUNT, size=episode)[-1]
    return np.clip(_DEFAULT_COLORS + color_std * noise[setting_index], 0, 1)


def set_colors(physics: Physics, colors: np.ndarray) -> None:
    """Sets the floor, body and sky to `colors`, (3, 3) RGB in [0, 1]."""
    floor, body, sky = colors
    # MuJoCo generates the gradient, stars and checker pattern, so compile a model with only the two textures.
    includes = '<mujoco><include file="./common/skybox.xml"/><include file="./common/materials.xml"/></mujoco>'
    spec = mujoco.MjSpec.from_string(includes, include=dict(common.ASSETS))
    spec.texture("skybox").rgb1 = sky
    spec.texture("grid").rgb1 = floor
    spec.texture("grid").rgb2 = np.minimum(floor + 0.1, 1)
    texture_model, model = spec.compile(), physics.model.ptr
    model.material("self").rgba[:3] = body
    for name in ("skybox", "grid"):
        replace_texture(physics, name, get_texels(texture_model, name))


def replace_texture(physics: Physics, name: str, image: np.ndarray) -> None:
    """Replaces a texture by a uint8 RGB image of its size, in the model and in the GL context."""
    model = physics.model.ptr
    get_texels(model, name)[:] = image
    with physics.contexts.gl.make_current() as context:
        context.call(mujoco.mjr_uploadTexture, model, physics.contexts.mujoco.ptr, model.texture(name).id)


def get_texels(model: mujoco.MjModel, name: str) -> np.ndarray:
    """A writable (height, width, 3) view of a texture."""
    index = model.texture(name).id
    start, height, width = model.tex_adr[index], model.tex_height[index], model.tex_width[index]
    return model.tex_data[start : start + 3 * height * width].reshape(height, width, 3)
