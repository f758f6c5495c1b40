"""CPU matrix products for the small batches of a decoding step."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import mkldnn
from torch.nn import Linear

MAX_SMALL_BATCH_ROWS = 128


def optimize_linear_layers(model: torch.nn.Module) -> None:
    """Switch the plain CPU `Linear` layers of `model` to a product that suits few input rows.

    The product depends on the dtype, and the gain on the CPU. Quantized and offloaded layers,
    which have their own `forward`, are left unchanged.
    """
    for layer in model.modules():
        if type(layer) is not Linear or "forward" in vars(layer) or not layer.weight.is_cpu:
            continue
        if layer.weight.dtype == torch.float32:
            vars(layer)["forward"] = partial(_multiply_weight_first, layer)
        elif layer.weight.dtype == torch.bfloat16 and _supports_bfloat16():
            # oneDNN would otherwise reorder the weight in every call.
            weight = torch.ops.mkldnn._reorder_linear_weight(
                layer.weight.detach(), MAX_SMALL_BATCH_ROWS
            )
            vars(layer)["forward"] = partial(_multiply_reordered, weight, layer.bias)


def _supports_bfloat16() -> bool:
    return bool(mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())  # type: ignore[no-untyped-call]


def _multiply_reordered(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _multiply_weight_first(layer: Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() > MAX_SMALL_BATCH_ROWS * layer.in_features:
        return Linear.forward(layer, inputs)
    product = layer.weight @ inputs.reshape(-1, layer.in_features).T
    outputs = product.T.contiguous().view(*inputs.shape[:-1], layer.out_features)
    return outputs if layer.bias is None else outputs.add_(layer.bias)
