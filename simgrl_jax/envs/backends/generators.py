"""Seeds the random generators that a user's environment does not seed from `reset(seed=...)`.

An environment that calls `np.random.default_rng(0)` or `random.seed(0)` once would otherwise give the same episodes in
every copy, and after every resume. Its generators can be anywhere, so they are found through the garbage collector.
"""

import gc
import hashlib
import json
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

_GLOBAL_GENERATORS = (vars(np.random.mtrand)["_rand"], vars(random)["_inst"])


class _Generator:
    """One of NumPy's or Python's generators.

    Attributes:
        key: A hash of `initial_state`. It identifies a seeded generator in every process, and keeps the user's seed.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.initial_state = self.get_state()
        text = json.dumps(self.initial_state, default=np.ndarray.tolist)
        self.key = int.from_bytes(hashlib.sha256(text.encode()).digest())

    def get_state(self) -> Any:
        if isinstance(self.source, random.Random):
            return random.Random.getstate(self.source)
        if isinstance(self.source, np.random.RandomState):
            state: Any = self.source.get_state(legacy=False)
            if state["bit_generator"] == "MT19937":  # `set_state` reads a list ten times as fast as an array.
                state["state"]["key"] = state["state"]["key"].tolist()
            return state
        return self.source.bit_generator.state

    def set_state(self, state: Any) -> None:
        if isinstance(self.source, random.Random):
            random.Random.setstate(self.source, state)
        elif isinstance(self.source, np.random.RandomState):
            self.source.set_state(state)
        else:
            self.source.bit_generator.state = state

    def seed(self, *entropy: int) -> None:
        sequence = np.random.SeedSequence(entropy)
        if isinstance(self.source, random.Random):
            random.Random.seed(self.source, int(sequence.generate_state(1, np.uint64)[0]))
        else:
            bit_generator: Any = self.source._bit_generator
            self.set_state(type(bit_generator)(sequence).state)


class ProcessGenerators:
    """The generators that the environments of one worker may share, such as `np.random` and module-level ones.

    Each environment has its own states of them, so that no result depends on which environments share a worker.
    """

    def __init__(self) -> None:
        gc.collect()  # for the generators of earlier environments
        self._generators_by_id: dict[int, _Generator] = {}
        self.shared = self.find_new_generators()
        self.owner: EnvironmentGenerators | None = None
        self.has_environment = False

    def find_new_generators(self) -> list[_Generator]:
        """The generators that were created since the last call."""
        types: set[type[Any]] = {np.random.Generator, np.random.RandomState, random.Random}
        types |= {subclass for base in types for subclass in base.__subclasses__()} - {random.SystemRandom}
        sources = (
            value for value in gc.get_objects() if type(value) in types and id(value) not in self._generators_by_id
        )
        new_generators = {id(source): _Generator(source) for source in sources}
        self._generators_by_id |= new_generators
        return list(new_generators.values())

    def close(self) -> None:
        """Restores the initial states, so that later environments derive the same keys."""
        for generator in self.shared:
            generator.set_state(generator.initial_state)


class EnvironmentGenerators:
    """One environment's own generators, and its states of the shared ones."""

    def __init__(self, process: ProcessGenerators, entropy: Sequence[int]) -> None:
        """Seeds the shared generators with `entropy` for the constructor of the environment."""
        self._process = process
        self._private: list[_Generator] = []
        self._saved_states: list[Any] = []
        self.activate()
        for generator in process.shared:
            generator.seed(generator.key, *entropy)

    def register_new_generators(self) -> None:
        """Registers the generators that the environment has created."""
        # The first environment may also have imported modules, whose generators the others use too.
        target = self._private if self._process.has_environment else self._process.shared
        target += self._process.find_new_generators()
        self._process.has_environment = True

    def activate(self) -> None:
        """Loads this environment's states into the shared generators. Call it before the environment's code runs."""
        process = self._process
        if process.owner is not self:
            if process.owner:
                process.owner._saved_states = [generator.get_state() for generator in process.shared]
            for generator, state in zip(process.shared, self._saved_states, strict=False):
                generator.set_state(state)
            process.owner = self

    def seed(self, episode_seed: int) -> None:
        self.activate()
        for generator in (*self._process.shared, *self._private):
            # Constant keys make the global generators reproducible even if the user never seeds them.
            generator.seed(0 if generator.source in _GLOBAL_GENERATORS else generator.key, episode_seed)
