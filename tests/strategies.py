"""Random layers and networks, each with an input that fits."""

import copy
import math

import numpy as np
from hypothesis import strategies as st

from dlscratch import Network, layers

ACTIVATIONS = ["Relu", "LeakyRelu", "Sigmoid", "Tanh", "Elu", "Gelu"]
ANY_SHAPE = [
    *ACTIVATIONS,
    "Affine",
    "Dropout",
    "BatchNormalization",
    "LayerNormalization",
    "Residual",
]
IMAGES_ONLY = ["Convolution", "Pooling", "AveragePooling", "GlobalAveragePooling"]
KINDS = ANY_SHAPE + IMAGES_ONLY
LOSSES = ["SoftmaxWithLoss", "MeanSquaredError", "SigmoidWithLoss"]

rngs = st.integers(0, 2**31).map(np.random.default_rng)
widths = st.sampled_from([1, 2, 3, 7, 13, 16, 17, 33])  # around the kernels' vector widths
image_shapes = st.tuples(widths, st.integers(1, 9), st.integers(1, 9))
sample_shapes = image_shapes | st.tuples(widths) | st.tuples(st.integers(1, 4), widths)


def weights(rng, *shape):
    fan_in = shape[0] if len(shape) == 2 else math.prod(shape[1:])
    return rng.normal(size=shape) / math.sqrt(fan_in)


@st.composite
def layer_for(draw, kind, shape):
    """A float64 layer of this kind for samples of this shape."""
    rng, cls = draw(rngs), getattr(layers, kind)
    if kind == "Affine":
        outputs = draw(widths)
        return cls(weights(rng, math.prod(shape), outputs), rng.normal(size=outputs))
    if kind in ("Convolution", "Pooling", "AveragePooling"):
        pad, stride = draw(st.integers(0, 2)), draw(st.integers(1, 3))
        smallest = 1 if kind == "Convolution" else pad + 1
        window = [draw(st.integers(smallest, min(size + 2 * pad, 5))) for size in shape[1:]]
        if kind != "Convolution":
            return cls(*window, stride, pad)
        filters = draw(widths)
        return cls(weights(rng, filters, shape[0], *window), rng.normal(size=filters), stride, pad)
    if kind == "BatchNormalization":
        size = draw(st.sampled_from([shape[0], math.prod(shape)]))
        gamma, beta, mean = rng.normal(size=(3, size))
        return cls(gamma, beta, 0.8, mean, rng.uniform(0.5, 2, size))
    if kind == "LayerNormalization":
        # One or two values normalise to constants, where all that is left is rounding.
        tails = [shape[i:] for i in range(len(shape)) if math.prod(shape[i:]) > 2] or [shape]
        return cls(*rng.normal(size=(2, *draw(st.sampled_from(tails)))))
    if kind == "Residual":
        inner = [draw(layer_for(draw(st.sampled_from(ACTIVATIONS)), shape))]
        if len(shape) == 3:
            W = weights(rng, shape[0], shape[0], 3, 3)
            inner.append(layers.Convolution(W, rng.normal(size=shape[0]), pad=1))
        elif len(shape) == 1:
            inner.append(layers.Affine(weights(rng, *shape, *shape), rng.normal(size=shape)))
        return cls(draw(st.permutations(inner)))
    if kind in ("LeakyRelu", "Elu", "Dropout"):
        return cls(draw(st.sampled_from([0.1, 0.3, 0.5])))
    return cls()


@st.composite
def layer_cases(draw, kind):
    """(layer, x, rng), in float64."""
    shape, rng = draw(image_shapes if kind in IMAGES_ONLY else sample_shapes), draw(rngs)
    batch = draw(st.integers(4 if kind == "BatchNormalization" else 1, 7))
    return draw(layer_for(kind, shape)), rng.normal(size=(batch, *shape)), rng


def targets(rng, loss, shape):
    if loss == "SoftmaxWithLoss":
        return rng.integers(shape[1], size=shape[0])
    return rng.random(shape)


@st.composite
def network_cases(draw, middle=None):
    """(net, x, t), in float64. `middle` makes a layer to put somewhere among the others."""
    shape, rng = draw(image_shapes | sample_shapes), draw(rngs)
    x = out = rng.normal(size=(draw(st.integers(6, 20)), *shape))
    chosen = []
    for _ in range(draw(st.integers(1, 6))):
        common = ["Relu", "Convolution", "Pooling"] * 3  # so that the fused stages come up often
        kind = draw(st.sampled_from(KINDS + common if out.ndim == 4 else ANY_SHAPE))
        chosen.append(draw(layer_for(kind, out.shape[1:])))
        out = copy.deepcopy(chosen[-1]).forward(out)
    if middle:
        chosen.insert(draw(st.integers(0, len(chosen))), middle())
    classes, loss = draw(st.sampled_from([2, 10, 17])), draw(st.sampled_from(LOSSES))
    chosen.append(layers.Affine(weights(rng, out[0].size, classes), rng.normal(size=classes)))
    net = Network(chosen, getattr(layers, loss)(), draw(st.sampled_from([0, 0.1])))
    return net, x, targets(rng, loss, (len(x), classes))


def converted(layer, device, dtype):
    """A copy of a layer on another device or in another dtype."""
    layer = copy.deepcopy(layer)
    Network([layer]).to(device).astype(dtype)
    return layer
