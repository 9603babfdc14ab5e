import jax
import numpy as np
import pytest

from uda_jax.data.rows import ROWS_FILE, stored_rows
from uda_jax.training.row_mapping import RowMapper
from uda_jax.training.sharding import Parallelism


@pytest.mark.parametrize("rows", [1, 255, 256, 257, 700])
def test_every_row_comes_back_once_and_in_order(rows, tmp_path):
    parallelism, done = Parallelism(tuple(jax.devices())), []
    inputs = np.arange(rows, dtype=np.float32)[:, None]
    np.save(tmp_path / ROWS_FILE, inputs)
    mapper = RowMapper(lambda offset, chunk: {"sum": chunk + offset}, parallelism.by_rows)
    outputs = mapper(0.5, stored_rows(tmp_path), done.append)
    np.testing.assert_array_equal(outputs["sum"], inputs + 0.5)
    assert sum(done) == rows
