"""Checks that the update can call each component of an extension, and that all of their methods take effect."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn

from simgrl_jax.agents.parts import (
    ActorLoss,
    Algorithm,
    AuxiliaryTask,
    CriticLoss,
    Learner,
    Preprocessor,
    StrongAugmentation,
    WeakAugmentation,
)
from simgrl_jax.errors import Refusal
from simgrl_jax.signatures import select_keywords
from simgrl_jax.user_code import syntax
from simgrl_jax.user_code.fingerprint import Fingerprint

_PROTOCOLS: dict[str, type] = {
    "learner": Learner,
    "preprocessor": Preprocessor,
    "weak": WeakAugmentation,
    "strong": StrongAugmentation,
    "critic_loss": CriticLoss,
    "actor_loss": ActorLoss,
    "auxiliary": AuxiliaryTask,
}
_OPTIONAL_COMPONENTS = ("strong", "auxiliary", "preprocessor")
_LOSSES = ("critic_loss", "actor_loss", "auxiliary")
_CONSTRUCTORS = ("__init__", "__post_init__")
_ENCODER_METHODS = ("__call__", "setup", "make_optimizers", "encode_guided")


def check_components(original: Algorithm, extended: Algorithm, extension: str, fingerprint: Fingerprint) -> None:
    """Raises `Refusal` if a component that `extension` changed would fail or be ignored."""
    if not isinstance(extended.encoder, nn.Module):
        raise Refusal(f"extension {extension}: encoder must be an instance of a Flax module, not {extended.encoder!r}.")
    for name in ("encoder", "preprocessor"):  # They are static arguments of `jit`.
        try:
            hash(getattr(extended, name))
        except TypeError:
            raise Refusal(
                f"extension {extension}: {name} must be hashable. Use a frozen dataclass, with tuples for its lists. "
                "Pass a pretrained array as an initializer: nn.initializers.constant(array)."
            ) from None
    if extended.encoder is not original.encoder and (
        problem := _find_ignored_encoder_method(extended.encoder, fingerprint)
    ):
        raise Refusal(f"extension {extension}: encoder {problem}. It may define: {', '.join(_ENCODER_METHODS)}.")
    for name, protocol in _PROTOCOLS.items():
        component = getattr(extended, name)
        if component is getattr(original, name) or (component is None and name in _OPTIONAL_COMPONENTS):
            continue
        members = {key: member for key, member in vars(protocol).items() if _is_public(key)}
        problem = _find_missing_member(component, members) or _find_unused_method(component, members, fingerprint)
        if problem:
            usage = ", ".join(key + _format_parameters(member) for key, member in members.items())
            raise Refusal(f"extension {extension}: {name} {problem}. Its protocol is: {usage}.")
    has_new_loss = any(getattr(extended, name) is not getattr(original, name) for name in _LOSSES)
    reads_strong_view = has_new_loss or fingerprint.mentioned_names & {"strong_view", "augmented"}
    if extended.strong and not original.strong and not reads_strong_view:
        raise Refusal(
            f"extension {extension} adds a strong augmentation that no loss reads. "
            "Also replace critic_loss, or extend --algorithm svea."
        )


def _is_public(name: str) -> bool:
    return name == "__call__" or not name.startswith("_")


def _is_augmentation_sampler(declaration: Any) -> bool:
    return declaration in (WeakAugmentation.__call__, StrongAugmentation.draw)


def _get_parameter_names(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _format_parameters(member: Any) -> str:
    return f"({', '.join(_get_parameter_names(member))})" if callable(member) else ""


def _find_missing_member(component: Any, members: dict[str, Any]) -> str | None:
    if isinstance(component, type):
        return f"is the class {component.__name__}, and must be an instance of it"
    for name, declaration in members.items():
        # A subclass of the protocol inherits its empty declarations.
        if not hasattr(component, name) or inspect.getattr_static(component, name, None) is declaration:
            return f"({type(component).__name__}) has no {name}"
        if callable(declaration):
            try:
                method = component if name == "__call__" else getattr(component, name)
                keywords = select_keywords(method, update_count=None) if _is_augmentation_sampler(declaration) else {}
                inspect.signature(method).bind(*_get_parameter_names(declaration), **keywords)
            except TypeError as error:
                return f"({type(component).__name__}) cannot take the arguments of {name}: {error}"
    return None


def _find_unused_method(component: Any, members: Collection[str], fingerprint: Fingerprint) -> str | None:
    cls = type(component)
    # A library's base class, such as a Flax module, may call any method.
    library_bases = (base for base in cls.__mro__ if not fingerprint.is_user_code(base))
    if any(
        base.__module__.partition(".")[0] not in ("simgrl_jax", "builtins", "typing", "abc") for base in library_bases
    ):
        return None
    return _describe_unused_method(cls, {*members, "compute_metrics"}, fingerprint)


def _find_ignored_encoder_method(encoder: nn.Module, fingerprint: Fingerprint) -> str | None:
    if not hasattr(encoder, "make_optimizers"):
        for name, field in vars(encoder).items():
            if isinstance(field, nn.Module) and hasattr(field, "make_optimizers"):
                return f"has no make_optimizers, so that of its submodule {name} would have no effect"
    # Flax and other libraries may call any method that they declare.
    library_names = (dir(base) for base in type(encoder).__mro__ if not fingerprint.is_user_code(base))
    return _describe_unused_method(type(encoder), set(_ENCODER_METHODS).union(*library_names), fingerprint)


def _describe_unused_method(cls: type, entry_names: set[str], fingerprint: Fingerprint) -> str | None:
    used = _find_used_methods(cls, entry_names | fingerprint.mentioned_names)
    for base in filter(fingerprint.is_user_code, cls.__mro__):
        for name, member in vars(base).items():
            if _is_public(name) and inspect.isfunction(member) and name not in used:
                return (
                    f"({cls.__name__}) defines {name}, which is never called and so would have no effect. "
                    "Move its code into a method that is called, or begin its name with an underscore"
                )
    return None


def _find_used_methods(cls: type, entry_names: set[str]) -> set[str]:
    """`entry_names`, and the methods of `cls` that those reach through `self` and `super()`."""
    used, pending = set(), [(name, cls.__mro__) for name in (*entry_names, *_CONSTRUCTORS)]
    while pending:
        name, bases = pending.pop()
        owner = next((base for base in bases if name in vars(base)), None)
        if (name, owner) in used:
            continue
        used.add((name, owner))
        member = vars(owner)[name] if owner else None
        if isinstance(member, property | functools.cached_property):
            member = member.fget if isinstance(member, property) else member.func
        if owner and callable(member) and inspect.isfunction(method := inspect.unwrap(member)):
            own_names, inherited_names = syntax.find_self_references(method.__code__)
            if name.endswith("__") and name != "__call__":  # A constructor passes `self` on only to set attributes.
                own_names = own_names - {"__call__"}
            pending += [(each, cls.__mro__) for each in own_names]
            pending += [(each, cls.__mro__[cls.__mro__.index(owner) + 1 :]) for each in inherited_names]
    return {name for name, _ in used}
