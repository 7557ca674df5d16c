"""Guess the next tokens of each request in a batch. Added to vLLM by vllm-forge.

A wrong guess costs time, and never changes the answer.
"""

from typing import Any

import numpy as np
import torch
from vllm.compilation.backends import set_model_tag
from vllm.config import replace
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.cpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.cpu.gumbel import gumbel_sample


def continuation(tokens: Any, shortest: int, longest: int, count: int) -> list[int]:
    """What followed the last tokens when they first came. A longer match wins."""
    ends, length = np.arange(len(tokens) - 1), 0
    while length < min(longest, len(tokens) - 1):
        longer = ends[ends >= length]
        longer = longer[tokens[longer - length] == tokens[-1 - length]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return tokens[ends[0] + 1 :][:count].tolist() if length >= shortest else []


class Ngrams:
    def __init__(self, runner: Any) -> None:
        self._states, self._asked = runner.req_states, runner.vllm_config.speculative_config

    def propose(self, batch: Any) -> list[list[int]]:
        asked, states = self._asked, self._states
        tokens, lengths = states.all_token_ids.numpy(), states.total_len.numpy()
        limits = asked.prompt_lookup_min, asked.prompt_lookup_max, asked.num_speculative_tokens
        return [
            continuation(tokens[slot, : lengths[slot]], *limits) for slot in batch.idx_mapping_np
        ]


class DraftModel:
    """Its layers have their own part of each block of the KV cache, so vLLM manages that too."""

    def __init__(self, runner: Any) -> None:
        self._runner, config = runner, runner.vllm_config
        asked = config.speculative_config
        self._count, self._config = asked.num_speculative_tokens, asked.draft_model_config
        own = replace(
            asked.apply_draft_overrides(config),
            model_config=self._config,
            quant_config=None,
            parallel_config=config.parallel_config,
        )
        with set_model_tag("draft_model"):
            self._model = get_model(vllm_config=own, prefix="draft_model")

    def propose(self, batch: Any) -> list[list[int]]:
        runner, states = self._runner, self._runner.req_states
        limit = min(runner.max_model_len, self._config.max_model_len)
        drafts: dict[int, list[int]] = {slot: [] for slot in batch.idx_mapping_np.tolist()}
        # It first reads what the model has just read, and then the token that the model added.
        unread, unfinished = {}, set()
        for slot, start in zip(drafts, batch.num_computed_tokens_np.tolist(), strict=True):
            end = int(states.num_computed_tokens_np[slot])
            if end < states.prefill_len_np[slot]:  # more of its prompt is to come
                unfinished.add(slot)
            else:
                end += 1
            if start < (end := min(end, limit)):
                unread[slot] = start, states.all_token_ids[slot, start:end].tolist()
        for _ in range(self._count):
            guesses = self._next_tokens(unread) if unread else []
            read, unread = unread, {}
            for (slot, (start, tokens)), guess in zip(read.items(), guesses, strict=True):
                if slot not in unfinished and start + len(tokens) < limit:
                    drafts[slot].append(guess)
                    unread[slot] = start + len(tokens), [guess]
        return list(drafts.values())

    def _next_tokens(self, unread: dict[int, tuple[int, list[int]]]) -> list[int]:
        """`unread` has a position and the tokens from there on, by the slot of their request."""
        runner, tables = self._runner, self._runner.block_tables
        slots = torch.tensor(list(unread))
        starts = torch.tensor([start for start, _ in unread.values()], dtype=torch.int32)
        counts = torch.tensor([len(tokens) for _, tokens in unread.values()], dtype=torch.int32)
        tokens = torch.tensor([t for _, each in unread.values() for t in each], dtype=torch.int32)
        positions = torch.cat([torch.arange(at, at + len(each)) for at, each in unread.values()])
        firsts = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        computed = torch.zeros(runner.max_num_reqs, dtype=torch.int32).index_put((slots,), starts)
        places = torch.empty(tables.num_kv_cache_groups, len(tokens), dtype=torch.int64)
        tables.compute_slot_mappings(slots, firsts, positions, len(tokens), out=places)
        metadata = build_attn_metadata(
            attn_groups=runner.attn_groups,
            num_reqs=len(slots),
            num_tokens=len(tokens),
            query_start_loc=firsts,
            max_query_len=int(counts.max()),
            seq_lens=starts + counts,
            max_seq_len=int((starts + counts).max()),
            block_tables=tables.gather_block_tables(slots, len(slots), None, computed),
            slot_mappings=places,
            kv_cache_config=runner.kv_cache_config,
            seq_lens_cpu_upper_bound=starts + counts,
            positions=positions,
            is_prefilling=counts > 1,
        )
        by_layer = build_slot_mappings_by_layer(places, runner.kv_cache_config)
        known = tokens.clamp(max=self._config.get_vocab_size() - 1)
        with set_forward_context(
            metadata, runner.vllm_config, num_tokens=len(tokens), slot_mapping=by_layer
        ):
            hidden = self._model(input_ids=known, positions=positions)
        lasts, sampling = firsts[1:] - 1, runner.sampler.sampling_states
        logits = self._model.compute_logits(hidden[lasts])[:, : runner.vocab_size].contiguous()
        # With the random numbers that the model will get, both sample the same token more often.
        guesses = gumbel_sample(
            logits, slots, sampling.temperature, sampling.seeds, positions[lasts], True, False
        )
        return guesses.tolist()  # type: ignore[no-any-return]
