"""Calling layers so that masks travel as they did in Keras 2.

An `Embedding` or a `Masking` layer attaches a mask to its output, and later layers skip the masked
steps. Keras 3 drops the mask in places where Keras 2 kept it, such as between two recurrent layers.
We then carry it ourselves, and hand it to the next layer that needs it as an argument.
"""

from typing import Any

import keras

from bundle.keras import internals
from bundle.keras.layers import Refusal

_USE_IT = {"RNN", "SimpleRNN", "GRU", "LSTM", "Bidirectional", "GlobalAveragePooling1D"}
_PASS_IT_ON = {
    *("Dense", "Activation", "ReLU", "LeakyReLU", "PReLU", "ELU", "ActivityRegularization"),
    *("Dropout", "SpatialDropout1D", "GaussianNoise", "GaussianDropout", "AlphaDropout"),
    *("BatchNormalization", "LayerNormalization", "UnitNormalization", "TimeDistributed"),
}
_IGNORE_IT = {
    *("Masking", "Flatten", "Reshape", "Permute", "ZeroPadding1D", "Cropping1D", "UpSampling1D"),
    *("Conv1D", "SeparableConv1D", "DepthwiseConv1D", "Conv1DTranspose"),
    *("MaxPooling1D", "AveragePooling1D", "GlobalMaxPooling1D"),
}


class Masks:
    """Follows the masks through the calls that make up a model."""

    def __init__(self) -> None:
        # By a tensor's id: the tensor, which keeps that id in use, and its mask. The mask is None
        # if it was made inside a nested model, from where it cannot be handed on.
        self._carried: dict[int, tuple[Any, Any]] = {}
        self._masking_models: set[int] = set()
        self.times_handed_on = 0

    def has_mask(self, tensor: Any) -> bool:
        """Whether a tensor had a mask in Keras 2."""
        return id(tensor) in self._carried or internals.mask_of(tensor) is not None

    def note_model(self, model: Any, outputs: Any) -> None:
        """Remember whether a model's outputs have masks, for when it is called as a layer."""
        if any(map(self.has_mask, keras.tree.flatten(outputs))):
            self._masking_models.add(id(model))

    def call(self, layer: Any, inputs: Any, keywords: dict[str, Any]) -> Any:
        """Call a layer on symbolic tensors, or refuse if a mask would act differently."""
        tensors = keras.tree.flatten([inputs, list(keywords.values())])
        kind = type(layer).__name__ if type(layer).__module__.startswith("keras.") else "custom"
        if not any(map(self.has_mask, tensors)) or kind in _IGNORE_IT:
            outputs = layer(inputs, **keywords)
            if id(layer) in self._masking_models:
                self._carry(keras.tree.flatten(outputs), None)
            return outputs
        is_native = [internals.mask_of(tensor) is not None for tensor in tensors]
        is_carried = any(id(tensor) in self._carried for tensor in tensors)
        if (kind == "Concatenate" and all(is_native)) or (kind == "custom" and not is_carried):
            return layer(inputs, **keywords)
        first = tensors[0]
        mask = (
            self._carried[id(first)][1] if id(first) in self._carried else internals.mask_of(first)
        )
        wraps_more = kind == "TimeDistributed" and type(layer.layer).__name__ not in _PASS_IT_ON
        if kind not in _USE_IT | _PASS_IT_ON or wraps_more or (kind in _USE_IT and mask is None):
            raise Refusal(
                f"sends a mask into {type(layer).__name__} {layer.name!r}, where Keras 3 treats it"
                " differently"
            )
        if kind in _USE_IT and is_carried and keywords.get("mask") is None:
            keywords = {**keywords, "mask": mask}
            self.times_handed_on += 1
        outputs = layer(inputs, **keywords)
        # A recurrent layer's last output and its states have no steps, and so no mask.
        rank = len(first.shape) if kind in _USE_IT else 0
        self._carry([out for out in keras.tree.flatten(outputs) if len(out.shape) >= rank], mask)
        return outputs

    def _carry(self, tensors: list[Any], mask: Any) -> None:
        for tensor in tensors:
            if internals.mask_of(tensor) is None:
                self._carried[id(tensor)] = tensor, mask
