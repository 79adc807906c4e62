"""SimGRL and SGQN in PyTorch, as the baseline of the wall-clock benchmark. `trainer.Trainer` is the entry point."""
