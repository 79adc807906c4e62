"""The pretrained policy that the README uses."""

import runs

from simgrl_jax import evaluate

POLICY = runs.ROOT / "pretrained" / "finger_spin" / "policy.npz"


def test_pretrained_policy_is_small_and_solves_finger_spin():
    assert POLICY.stat().st_size < 2_000_000
    single_returns, batch_returns = (
        evaluate(POLICY, ["train"], episodes, device="cpu")[0]["returns"] for episodes in (1, 2)
    )
    assert min(batch_returns) > 500  # random actions score about 10
    assert single_returns == batch_returns[:1]  # 500 steps of contacts would amplify any difference in rounding
