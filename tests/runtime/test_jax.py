"""JAX's host arrays, of which not all are plain numbers on one device."""

import numpy as np
import pytest

import hopsack as hs

jax = pytest.importorskip("jax")
X = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.fixture
def host():
    return jax.devices("cpu")[0]


@pytest.mark.parametrize("axes", [(), ("data",), (None, "data")], ids=str)
def test_outputs_of_any_rank_come_back_on_the_device_of_a_named_sharding(device, host, axes):
    mesh = jax.sharding.Mesh(np.array([host]), ("data",))
    x = jax.device_put(X, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)))
    results = hs.jit(lambda x: (x + 1, hs.sum(x, axis=1), hs.sum(x)), device=device)(x)
    for result, expected in zip(results, (X + 1, X.sum(axis=1), X.sum()), strict=True):
        assert result.devices() == {host}
        np.testing.assert_array_equal(result, expected)


def test_arrays_without_numbers_to_read_are_refused(host):
    program, deleted = hs.jit(lambda x: x + 1, device="sim"), jax.device_put(X, host) + 1
    deleted.delete()
    with jax.default_device(host):
        key = jax.random.key(7)
    for use in (program, program.lower):
        with pytest.raises(hs.LaunchError, match=r"x has JAX's own type key.*jax.random.key_data"):
            use(key)
        with pytest.raises(hs.LaunchError, match="x could not be exported"):
            use(deleted)
    assert program(jax.random.key_data(key)).tolist() == [1, 8]
