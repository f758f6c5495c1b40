"""Sequence packing with variable-length FlashAttention, for half precision on recent GPUs.

Each prefix is stored once. Attention over the prefixes and attention over the sequences' own tokens
are one kernel call each for the whole batch, and are merged by their log-sum-exps, as in Hydragen
(Juravsky et al., 2024).
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from explora.engines.packing import (
    LayerAttention,
    PackedModel,
    PrefixGroup,
    SequenceState,
    find_shared_prefix,
    merge_prefix_groups,
)

CACHE_MEMORY_SHARE = 0.7
"""Of the free GPU memory. The rest is for activations."""
BYTES_PER_LOGIT = 16
"""The model's output, its float32 copies, and their log-softmax."""
MIN_COMPUTE_CAPABILITY = (8, 0)


class KeyValuePool:
    """The keys and values of one batch: for each layer, [2, capacity, heads, head_dim]."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: list[Tensor] = []

    def write_slots(self, layer_index: int, slots: Tensor, key_values: Tensor) -> Tensor:
        """Write `key_values` to `slots`, and return the whole layer."""
        if layer_index == len(self._layers):
            self._layers.append(key_values.new_empty(2, self.capacity, *key_values.shape[2:]))
        return self._layers[layer_index].index_copy_(1, slots, key_values)


class PoolRegion(NamedTuple):
    """The slots of a sequence's prefix, and the first slot of its own tokens."""

    pool: KeyValuePool
    prefix_slots: range
    first_slot: int


class FlashPackedModel(PackedModel[PoolRegion]):
    """Launches a number of kernels that does not depend on the number of sequences."""

    max_batch_size = 1024
    max_tokens_per_pass = 8192

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config = model.config.get_text_config()
        head_count = config.num_attention_heads
        key_head_count = getattr(config, "num_key_value_heads", None) or head_count
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // head_count
        values_per_token = 2 * config.num_hidden_layers * key_head_count * head_dim
        self._bytes_per_token = values_per_token * model.dtype.itemsize
        self._bytes_per_logit_row = config.vocab_size * BYTES_PER_LOGIT

    @staticmethod
    def is_supported(model: Any) -> bool:
        """Return whether the device and dtype of `model` can run FlashAttention."""
        return bool(
            model.device.type == "cuda"
            and model.dtype in (torch.float16, torch.bfloat16)
            and torch.cuda.get_device_capability(model.device) >= MIN_COMPUTE_CAPABILITY
        )

    def count_admissible(self, groups: Sequence[PrefixGroup]) -> int:
        remaining_bytes = CACHE_MEMORY_SHARE * measure_free_memory(self.model.device)
        sequence_count = 0
        for group in merge_prefix_groups(groups):
            prefix_length = len(find_shared_prefix(group))
            remaining_bytes -= prefix_length * self._bytes_per_token
            for token_ids, logit_count, max_new_tokens in group:
                slot_count = len(token_ids) - prefix_length + max_new_tokens
                remaining_bytes -= slot_count * self._bytes_per_token
                remaining_bytes -= logit_count * self._bytes_per_logit_row
                if remaining_bytes < 0:
                    return max(sequence_count, 1)
                sequence_count += 1
        return sequence_count

    def start_sequences(self, groups: Sequence[PrefixGroup]) -> list[SequenceState[PoolRegion]]:
        pool = KeyValuePool(capacity=0)
        prefixes, sequences = [], []
        for group in merge_prefix_groups(groups):
            prefix = find_shared_prefix(group)
            prefix_slots = range(pool.capacity, pool.capacity + len(prefix))
            if prefix:
                prefixes.append(SequenceState(PoolRegion(pool, range(0), pool.capacity), prefix, 0))
            pool.capacity += len(prefix)
            for token_ids, logit_count, max_new_tokens in group:
                region = PoolRegion(pool, prefix_slots, pool.capacity)
                suffix = token_ids[len(prefix) :]
                sequences.append(SequenceState(region, suffix, len(prefix), logit_count))
                pool.capacity += len(suffix) + max_new_tokens
        if prefixes:
            self.run_step(prefixes)
        return sequences

    def prepare_attention(self, sequences: Sequence[SequenceState[PoolRegion]]) -> LayerAttention:
        return _BatchAttention(sequences, self.model.device)


def measure_free_memory(device: torch.device) -> int:
    """Return the bytes that PyTorch can still allocate, including its own unused reserve."""
    unused_reserve = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused_reserve


class _Segments:
    """Consecutive runs of query tokens, each paired with the range of keys that it attends to."""

    def __init__(self, pairs: Iterable[tuple[int, range]], device: torch.device) -> None:
        query_offsets, key_offsets = [0], [0]
        self._max_query_count = self._max_key_count = 0
        for query_count, keys in pairs:
            # The kernel takes adjacent ranges, so each gap is a segment without queries.
            query_offsets += [query_offsets[-1], query_offsets[-1] + query_count]
            key_offsets += [keys.start, keys.stop]
            self._max_query_count = max(self._max_query_count, query_count)
            self._max_key_count = max(self._max_key_count, len(keys))
        self._query_offsets, self._key_offsets = (
            torch.tensor(offsets, dtype=torch.int32, device=device)
            for offsets in (query_offsets, key_offsets)
        )

    def compute_attention(
        self, query: Tensor, key_values: Tensor, scale: float | None, is_causal: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp for a query of [tokens, heads, head_dim].

        Both are [tokens, key heads, query heads per key head, ...].
        """
        token_count, head_count, head_dim = query.shape
        key_head_count = key_values.shape[2]
        group_size = head_count // key_head_count
        if is_causal:
            fold = 1
            key_values = key_values.repeat_interleave(group_size, dim=2)
        else:
            # Heads that share keys are folded into the token axis, so the keys are read once.
            fold = group_size
            query = query.view(token_count, key_head_count, fold, head_dim)
            query = query.transpose(1, 2).flatten(0, 1)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            output, log_sum_exp = varlen_attn(
                query,
                key_values[0],
                key_values[1],
                self._query_offsets * fold,
                self._key_offsets,
                self._max_query_count * fold,
                self._max_key_count,
                return_aux=AuxRequest(lse=True),
                scale=scale,
                window_size=(-1, 0 if is_causal else -1),
            )
        if is_causal:
            shape = (token_count, key_head_count, group_size, -1)
            return output.view(shape), log_sum_exp.T.reshape(shape)
        shape = (token_count, group_size, key_head_count, -1)
        return output.view(shape).transpose(1, 2), log_sum_exp.T.reshape(shape).transpose(1, 2)


class _BatchAttention:
    """The attention of one forward pass: either every sequence's prefill, or one token of each."""

    def __init__(self, sequences: Sequence[SequenceState[PoolRegion]], device: torch.device):
        self._pool = sequences[0].cache.pool
        self._is_prefill = sequences[0].position == len(sequences[0].cache.prefix_slots)
        slots: list[int] = []
        has_prefix: list[bool] = []
        own_pairs = []
        for sequence in sequences:
            _, prefix_slots, first_slot = sequence.cache
            token_count = len(sequence.pending_token_ids)
            start = first_slot + sequence.position - len(prefix_slots)
            # A prefill attends to the pass's new keys, and a later step to the pool.
            if self._is_prefill:
                own_pairs.append((token_count, range(len(slots), len(slots) + token_count)))
            else:
                own_pairs.append((token_count, range(first_slot, start + token_count)))
            slots += range(start, start + token_count)
            has_prefix += [bool(prefix_slots)] * token_count
        self._slots = torch.tensor(slots, device=device)
        self._has_prefix = torch.tensor(has_prefix, device=device)[:, None, None, None]
        self._own_segments = _Segments(own_pairs, device)
        self._prefix_segments = None
        if any(has_prefix):
            runs = groupby(sequences, lambda sequence: sequence.cache.prefix_slots)
            prefix_pairs = (
                (sum(len(member.pending_token_ids) for member in members), prefix_slots)
                for prefix_slots, members in runs
            )
            self._prefix_segments = _Segments(prefix_pairs, device)

    def __call__(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        query = query[0].transpose(0, 1)
        new_key_values = torch.cat([key.transpose(1, 2), value.transpose(1, 2)])
        pooled = self._pool.write_slots(layer_index, self._slots, new_key_values)
        own_key_values = new_key_values if self._is_prefill else pooled
        output, own_mass = self._own_segments.compute_attention(
            query, own_key_values, scale, self._is_prefill
        )
        if self._prefix_segments:
            prefix_output, prefix_mass = self._prefix_segments.compute_attention(
                query, pooled, scale
            )
            prefix_weight = (prefix_mass - own_mass).sigmoid().where(self._has_prefix, 0)
            output = output.lerp(prefix_output, prefix_weight.to(output.dtype))
        return output.reshape(1, *query.shape)
