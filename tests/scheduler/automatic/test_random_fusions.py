"""Random fusions agree with the reference. HOPSACK_RANDOM_FUSIONS=2000 tries more."""

import os

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.random_fusions import RandomFusion


@settings(
    max_examples=int(os.environ.get("HOPSACK_RANDOM_FUSIONS", 20)),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # a smaller seed is no simpler fusion
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
@given(seed=st.integers(0, 2**32))
def test_a_random_fusion_on_random_strides_agrees_with_the_reference(device, seed):
    RandomFusion(seed).check(device)
