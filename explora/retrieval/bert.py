"""BERT's forward pass in NumPy, so that the default embedders need no PyTorch."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]

_STORAGE_DTYPES: dict[str, np.dtype[np.generic]] = {"F32": np.dtype("<f4"), "BF16": np.dtype("<u2")}

# NumPy has no erf. P, highest power first, is fitted so that tanh(x P(x²)) gives GELU within 1e-6.
_GELU_COEFFICIENTS = (
    *(1.8056184e-9, -1.334465e-7, 3.969111e-6, -5.524017e-5),
    *(-3.312996e-5, 0.03633428, 0.7978842),
)
_GELU_CHUNK_ROWS = 32
_ROW_ALIGNMENT = 4  # matrix products on 16 rows take two thirds of the time of 15


class SafetensorsReader:
    """Reads a model's weights. The safetensors package cannot load bfloat16 into NumPy."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_offset = file.tell()

    def __getitem__(self, name: str) -> FloatArray:
        return convert_to_float32(self.read_raw_tensor(name))

    def read_raw_tensor(self, name: str) -> NDArray[np.generic]:
        """Return a tensor in its stored precision, with bfloat16 as uint16."""
        tensor = self._header[name]
        (start, end), dtype = tensor["data_offsets"], _STORAGE_DTYPES[tensor["dtype"]]
        count = (end - start) // dtype.itemsize
        flat = np.fromfile(self._path, dtype, count, offset=self._data_offset + start)
        return flat.reshape(tensor["shape"])


def convert_to_float32(tensor: NDArray[np.generic]) -> FloatArray:
    """Convert a raw tensor to float32. A bfloat16 is the upper 16 bits of a float32."""
    if tensor.dtype == _STORAGE_DTYPES["BF16"]:
        tensor = tensor.astype(np.uint32) << 16
    return tensor.view(np.float32)


@dataclass(frozen=True)
class BertConfig:
    """The hyperparameters that are not read from a model's weights."""

    layer_count: int
    head_count: int
    layer_norm_epsilon: float
    position_offset: int


class BertModel:
    """A BERT encoder (Devlin et al., 2019). It is immutable, so threads may share it."""

    def __init__(self, weights: SafetensorsReader, config: BertConfig) -> None:
        self._word_embeddings = weights.read_raw_tensor("embeddings.word_embeddings.weight")
        positions = weights["embeddings.position_embeddings.weight"][config.position_offset :]
        self._position_embeddings = (
            positions + weights["embeddings.token_type_embeddings.weight"][0]
        )
        self._norm = _LayerNorm(weights, "embeddings", config)
        self._layers = [
            _EncoderLayer(weights, f"encoder.layer.{index}", config)
            for index in range(config.layer_count)
        ]

    def __call__(self, tokens: NDArray[np.int64]) -> FloatArray:
        """Return the last layer's vector for each token of a batch of equally long texts."""
        batch_size, length = tokens.shape
        embedded = (
            convert_to_float32(self._word_embeddings[tokens]) + self._position_embeddings[:length]
        )
        rows = embedded.reshape(tokens.size, -1)
        hidden = self._norm(np.pad(rows, ((0, -len(rows) % _ROW_ALIGNMENT), (0, 0))))
        for layer in self._layers:
            hidden = layer(hidden, batch_size, length)
        return hidden[: tokens.size].reshape(batch_size, length, -1)


class _EncoderLayer:
    def __init__(self, weights: SafetensorsReader, name: str, config: BertConfig) -> None:
        self._head_count = config.head_count
        self._projections = [
            _Linear(weights, f"{name}.attention.self.{projection}")
            for projection in ("query", "key", "value")
        ]
        self._attention_output = _Linear(weights, f"{name}.attention.output.dense")
        self._attention_norm = _LayerNorm(weights, f"{name}.attention.output", config)
        self._intermediate = _Linear(weights, f"{name}.intermediate.dense")
        self._output = _Linear(weights, f"{name}.output.dense")
        self._norm = _LayerNorm(weights, f"{name}.output", config)

    def __call__(self, hidden: FloatArray, batch_size: int, length: int) -> FloatArray:
        attended = self._compute_attention(hidden, batch_size, length)
        hidden = self._attention_norm(hidden + self._attention_output(attended))
        return self._norm(hidden + self._output(apply_gelu(self._intermediate(hidden))))

    def _compute_attention(self, hidden: FloatArray, batch_size: int, length: int) -> FloatArray:
        token_count, head_size = batch_size * length, hidden.shape[1] // self._head_count
        queries, keys, values = (
            projection(hidden)[:token_count]
            .reshape(batch_size, length, self._head_count, head_size)
            .swapaxes(1, 2)
            for projection in self._projections
        )
        # A column for each query, since NumPy reduces columns faster than short rows.
        attention = keys @ (queries * head_size**-0.5).swapaxes(2, 3)
        attention -= attention.max(axis=2, keepdims=True)
        np.exp(attention, out=attention)
        attention /= attention.sum(axis=2, keepdims=True)
        attended = np.zeros_like(hidden)
        attended[:token_count] = (
            (attention.swapaxes(2, 3) @ values).swapaxes(1, 2).reshape(token_count, -1)
        )
        return attended


class _Linear:
    def __init__(self, weights: SafetensorsReader, name: str) -> None:
        self._weight = np.ascontiguousarray(weights[f"{name}.weight"].T)
        self._bias = weights[f"{name}.bias"]

    def __call__(self, rows: FloatArray) -> FloatArray:
        result: FloatArray = rows @ self._weight
        result += self._bias
        return result


class _LayerNorm:
    def __init__(self, weights: SafetensorsReader, name: str, config: BertConfig) -> None:
        self._scale = weights[f"{name}.LayerNorm.weight"]
        self._bias = weights[f"{name}.LayerNorm.bias"]
        self._epsilon = config.layer_norm_epsilon

    def __call__(self, rows: FloatArray) -> FloatArray:
        """Normalize `rows` in place."""
        rows -= rows.mean(axis=1, keepdims=True)
        rows /= np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + self._epsilon)
        rows *= self._scale
        rows += self._bias
        return rows


def apply_gelu(rows: FloatArray) -> FloatArray:
    """Apply GELU to `rows` in place, in chunks that fit in the CPU cache."""
    for start in range(0, len(rows), _GELU_CHUNK_ROWS):
        chunk = rows[start : start + _GELU_CHUNK_ROWS]
        squares = chunk * chunk
        gate = squares * _GELU_COEFFICIENTS[0]
        for coefficient in _GELU_COEFFICIENTS[1:-1]:
            gate += coefficient
            gate *= squares
        gate += _GELU_COEFFICIENTS[-1]
        gate *= chunk
        np.tanh(gate, out=gate)
        gate += 1
        chunk *= gate
        chunk *= 0.5
    return rows
