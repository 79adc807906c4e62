"""Learners: the actor-critic base class, and SAC."""
