"""One module for each built-in algorithm. `config.algorithms` names the builder function of each."""
