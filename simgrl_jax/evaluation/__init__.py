"""Policies, and the rollout that scores, recordings and saliency share."""
