"""TensorFlow and Keras restore, and compute with, what we have changed."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support.checkpoints import FIXTURES, contents_of, floats, same
from tensorflow.python.distribute.sharded_variable import ShardedVariable

import bundle

X = np.ones((2, 2), np.float32)
OPTIMIZERS = {
    "slots": tf_keras.optimizers.legacy.Adam,
    "no slots": tf_keras.optimizers.legacy.SGD,
    "newer": tf_keras.optimizers.Adam,
}


def model_with(optimizer, keras=tf_keras, trained=True):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3), keras.layers.Dense(1)])
    if optimizer:
        model.compile(optimizer(), "mse")
    if trained:
        model.train_on_batch(X, np.ones((2, 1)))
    return model


def agree(a, b):
    return all(map(same, a.get_weights(), b.get_weights()))


@pytest.mark.parametrize("format", ["v2", "v1"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_stripped_keras_weights_restore(tmp_path, optimizer, format):
    original, small = model_with(optimizer), str(tmp_path / "small")
    original.save_weights(tmp_path / "full")
    bundle.convert(tmp_path / "full", small, strip_optimizer=True, format=format)
    assert len(bundle.load(small)) == 5
    plain, compiled = model_with(None, trained=False), model_with(optimizer)
    plain.load_weights(small).assert_consumed()
    compiled.load_weights(small).assert_nontrivial_match()
    assert agree(plain, original)
    assert agree(compiled, original)
    assert np.isfinite(compiled.train_on_batch(X, np.ones((2, 1))))


@pytest.mark.parametrize(
    ("keras", "optimizer"),
    [*((tf_keras, o) for o in OPTIMIZERS.values()), (tf.keras, tf.keras.optimizers.Adam)],
    ids=[*OPTIMIZERS, "keras 3"],
)
def test_stripped_checkpoints_restore(tmp_path, keras, optimizer):
    original, fresh = model_with(optimizer, keras), model_with(optimizer, keras)
    path = tf.train.Checkpoint(net=original, opt=original.optimizer).save(str(tmp_path / "full"))
    bundle.convert(path, tmp_path / "small", strip_optimizer=True)
    sizes = sorted(array.size for array in bundle.load(tmp_path / "small").values() if array.ndim)
    assert sizes == [1, 3, 3, 6]
    status = tf.train.Checkpoint(net=fresh, opt=fresh.optimizer).restore(str(tmp_path / "small"))
    status.expect_partial().assert_nontrivial_match()
    assert agree(fresh, original)


def test_renamed_objects_restore_under_either_name(tmp_path):
    original = model_with(OPTIMIZERS["slots"], trained=False)
    weight, optimizer = tf.Variable([1.0, 2.0]), original.optimizer
    optimizer.apply_gradients([(tf.ones(2), weight)])
    tf.train.Checkpoint(old={"w": weight}, opt=optimizer).write(str(tmp_path / "a"))
    bundle.convert(
        tmp_path / "a", tmp_path / "b", rename={"^old/": "new/deep/", r"\bopt/": "adam/"}
    )
    for place in (
        lambda w, o: {"new": {"deep": {"w": w}}, "adam": o},
        lambda w, o: {"old": {"w": w}, "opt": o},
    ):
        fresh, adam = tf.Variable([0.0, 0.0]), OPTIMIZERS["slots"]()
        adam.apply_gradients([(tf.zeros(2), fresh)])
        tf.train.Checkpoint(**place(fresh, adam)).read(str(tmp_path / "b")).assert_consumed()
        assert same(fresh.numpy(), weight.numpy())
        assert same(adam.get_slot(fresh, "m").numpy(), optimizer.get_slot(weight, "m").numpy())


def test_swapped_names_swap_the_values(tmp_path):
    bundle.save_tree(tmp_path / "a", {"x": {"w": 1.0}, "y": {"w": 2.0}})
    bundle.convert(tmp_path / "a", tmp_path / "b", rename={"^x": "t", "^y": "x", "^t": "y"})
    x, y = (tf.Variable(0.0, dtype=tf.float64) for _ in "xy")
    tf.train.Checkpoint(x={"w": x}, y={"w": y}).read(str(tmp_path / "b")).assert_consumed()
    assert (x.numpy(), y.numpy()) == (2, 1)


@pytest.mark.parametrize("save_counter", [None, 5])
def test_trees(prefix, save_counter):
    tree = {"a/b.c": floats(2), "layers": [{"w": floats(2, 2)}, (np.int32(3),)], "text": b"x"}
    bundle.save_tree(prefix, tree, save_counter=save_counter, update_state=True, max_shard_size=8)
    variables = tf.nest.map_structure(lambda value: tf.Variable(tf.zeros_like(value)), tree)
    root = tf.train.Checkpoint(**variables)
    restore = root.read if save_counter is None else root.restore
    restore(tf.train.latest_checkpoint(str(prefix.parent))).assert_consumed()
    assert all(
        same(v.numpy(), a) for v, a in zip(*map(tf.nest.flatten, (variables, tree)), strict=True)
    )
    assert root.save_counter.numpy() == (save_counter or 0)


def test_a_tree_has_the_bytes_of_tensorflows(tmp_path):
    tree = {"a": floats(2), "b": {"y": floats(1), "x": [floats(3), floats(4)]}}
    variables = {
        "a": tf.Variable(tree["a"]),
        "b": {"y": tf.Variable(tree["b"]["y"]), "x": list(map(tf.Variable, tree["b"]["x"]))},
    }
    tf.train.Checkpoint(**variables).write(str(tmp_path / "tf/ckpt"))
    bundle.save_tree(tmp_path / "us/ckpt", tree)
    assert contents_of(tmp_path / "us") == contents_of(tmp_path / "tf")


def set_variable(path, variable_name, value):
    with bundle.open(path) as checkpoint:
        (key,) = [
            name for name, tensor in checkpoint.items() if tensor.variable_name == variable_name
        ]
        bundle.save(checkpoint.prefix, {**checkpoint, key: np.array(value, np.float32)})


def test_a_changed_weight_is_computed_with(copy_of):
    set_variable(folder := copy_of("saved_model"), "scale", [5, 7])
    served = tf.saved_model.load(str(folder))
    assert served.serve(X[:1])["y"].numpy().tolist() == [[5, 7]]
    set_variable(folder := copy_of("keras"), "dense_1/kernel", [[0], [0], [0]])
    set_variable(folder, "dense_1/bias", [4])
    model = model_with(None, trained=False)
    model.load_weights(folder / "ckpt").expect_partial()
    assert model(X).numpy().tolist() == [[4], [4]]


def test_a_copied_iterator_resumes(prefix):
    bundle.save(prefix, bundle.load(FIXTURES / "training"))
    iterator = iter(tf.data.Dataset.range(9))
    tf.train.Checkpoint(iterator=iterator).read(str(prefix)).expect_partial()
    assert next(iterator) == 1


def test_an_average_restores(tmp_path):
    models = [model_with(OPTIMIZERS["newer"]) for _ in range(2)]
    for number, model in enumerate(models):
        model.save_weights(tmp_path / str(number))
    means = [(a + b) / 2 for a, b in zip(*(model.get_weights() for model in models), strict=True)]
    bundle.average([tmp_path / "0", tmp_path / "1"], tmp_path / "mean")
    models[0].load_weights(tmp_path / "mean").assert_consumed()
    assert all(map(same, models[0].get_weights(), means))


class Everything(tf.Module):
    """What a SavedModel can hold that does not map one variable to one key."""

    def __init__(self):
        self.model = model_with(OPTIMIZERS["slots"])
        self.dense = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2)
        self.static = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)
        self.growing = tf.Variable([1.0, 2.0], shape=[None])
        self.random = tf.random.Generator.from_seed(1)
        parts = [tf.Variable([1.0]), tf.Variable([2.0, 3.0])]
        self.sharded = ShardedVariable(parts)


def test_verify_accepts_what_tensorflow_saves(tmp_path):
    tf.saved_model.save(Everything(), str(tmp_path / "module"))
    tf.train.Checkpoint(root=Everything()).save(str(tmp_path / "training/ckpt"))
    model_with(OPTIMIZERS["newer"]).save(tmp_path / "keras 2")
    model_with(tf.keras.optimizers.Adam, tf.keras).export(str(tmp_path / "keras 3"))
    assert [bundle.verify(folder).problems for folder in tmp_path.iterdir()] == [[]] * 4
