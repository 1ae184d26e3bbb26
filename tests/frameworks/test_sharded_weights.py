"""Weights that Keras 3 has spread over several files."""

import keras
import pytest
from support.checkpoints import same

import bundle


def model():
    layers = keras.layers
    hidden, scores = layers.Dense(16, name="hidden"), layers.Dense(8, name="scores")
    return keras.Sequential([keras.Input((8,)), hidden, layers.BatchNormalization(), scores])


@pytest.mark.parametrize("options", [{}, {"weights": True}, {"strip_optimizer": True}])
def test_the_shards_read_as_one_file_does(tmp_path, options):
    saved = model()
    saved.compile("adam", "mse")
    saved.optimizer.build(saved.trainable_variables)
    saved.save_weights(whole := tmp_path / "whole.weights.h5")
    saved.save_weights(index := tmp_path / "x.weights.json", max_shard_size=550 / 2**30)
    assert bundle.open(index).num_shards > 3
    assert same(bundle.load(index, **options), bundle.load(whole, **options))
    bundle.keras.load_weights(fresh := model(), index)
    assert all(map(same, fresh.get_weights(), saved.get_weights()))
