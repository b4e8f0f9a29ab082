"""The layers (chapters 5 to 7).

Any object with `forward(x)` and `backward(dout)` is a layer. `forward` computes the output and
remembers what `backward` will need. `backward` takes dL/d(output), stores the gradient of each
parameter `p` as `dp`, and returns dL/dx.
"""

from dlscratch.layers.activations import Elu, Gelu, LeakyRelu, Relu, Sigmoid, Tanh
from dlscratch.layers.affine import Affine
from dlscratch.layers.arithmetic import AddLayer, MulLayer
from dlscratch.layers.convolution import Convolution, col2im, im2col
from dlscratch.layers.dropout import Dropout
from dlscratch.layers.losses import MeanSquaredError, SigmoidWithLoss, SoftmaxWithLoss
from dlscratch.layers.normalization import BatchNormalization, LayerNormalization
from dlscratch.layers.pooling import AveragePooling, GlobalAveragePooling, Pooling
from dlscratch.layers.residual import Residual

__all__ = [
    "AddLayer",
    "Affine",
    "AveragePooling",
    "BatchNormalization",
    "Convolution",
    "Dropout",
    "Elu",
    "Gelu",
    "GlobalAveragePooling",
    "LayerNormalization",
    "LeakyRelu",
    "MeanSquaredError",
    "MulLayer",
    "Pooling",
    "Relu",
    "Residual",
    "Sigmoid",
    "SigmoidWithLoss",
    "SoftmaxWithLoss",
    "Tanh",
    "col2im",
    "im2col",
]
