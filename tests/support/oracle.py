"""TensorFlow's own operations, on numpy arrays."""

import numpy as np
import tensorflow as tf


def to_tf(array, dtype_name):
    dtype = tf.as_dtype(dtype_name)
    return tf.bitcast(array, dtype) if dtype.is_quantized else tf.constant(array, dtype)


def tf_save(prefix, tensors, slices=None, format="v2"):
    """`tensors` are pairs of name and value, and `slices` their `shape_and_slice` strings."""
    names, values = [name for name, _ in tensors], [value for _, value in tensors]
    slices = slices or [""] * len(names)
    if format == "v1":
        tf.raw_ops.SaveSlices(
            filename=str(prefix), tensor_names=names, shapes_and_slices=slices, data=values
        )
    else:
        tf.raw_ops.SaveV2(
            prefix=str(prefix), tensor_names=names, shape_and_slices=slices, tensors=values
        )


def tf_restore(prefix, name, dtype_name):
    dtype = tf.as_dtype(dtype_name)
    (value,) = tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=[name], shape_and_slices=[""], dtypes=[dtype]
    )
    array = np.asarray(value.numpy(), object if dtype == tf.string else None)
    return array.view(dtype_name.removeprefix("q")) if dtype.is_quantized else array


def tf_load(prefix):
    types = tf.train.load_checkpoint(str(prefix)).get_variable_to_dtype_map()
    return {name: tf_restore(prefix, name, dtype.name) for name, dtype in types.items()}
