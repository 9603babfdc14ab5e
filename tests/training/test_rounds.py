import jax
import numpy as np
import pytest

from uda_jax.settings.defaults import settings_of
from uda_jax.training.data_loader import TrainingData
from uda_jax.training.rounds import in_chunks, jit_begin_round
from uda_jax.training.sharding import Parallelism
from uda_jax.training.state import seed_key, sizes_of, state_initialiser


@pytest.mark.parametrize("rows", [1, 256, 257, 700])
def test_every_row_comes_back_once_and_in_order(rows):
    parallelism, inputs = Parallelism(tuple(jax.devices())), np.arange(rows, dtype=np.float32)[:, None]
    outputs = jax.jit(lambda inputs: in_chunks(lambda chunk: {"sum": chunk + 0.5}, inputs, parallelism))(inputs)
    np.testing.assert_array_equal(outputs["sum"], inputs + 0.5)


@pytest.mark.full
def test_selecting_from_120_000_images_takes_little_memory_which_the_devices_share(eight_devices):
    given = {"method": "pfan", "model.backbone": "small_cnn", "data.image_size": 32, "data.crop": "none"}
    settings = settings_of(given)

    def working_memory(devices):
        parallelism = Parallelism(tuple(devices))
        shapes = [((50_000, 32, 32, 3), np.uint8), ((50_000,), np.int32), ((120_001, 32, 32, 3), np.uint8)]
        data = TrainingData(*(jax.ShapeDtypeStruct(*shape, sharding=parallelism.replicated) for shape in shapes))
        initialise = state_initialiser(settings, data.target, sizes_of(settings, 345, 120_001), parallelism)
        state = jax.eval_shape(initialise, seed_key(settings), {})
        compiled = jit_begin_round(state.stages[1], state, data, parallelism).lower(state, data, np.int32(0)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    one, eight = working_memory(eight_devices[:1]), working_memory(eight_devices)
    assert one < 1e9  # In one piece, the first layer's maps alone would take 7.9 GB.
    assert eight < one / 4
