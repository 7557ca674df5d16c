"""Speculative decoding without Triton. Added to vLLM by vllm-forge.

The model samples a token after each token of the draft, and a draft token stays only if it is the
one that was sampled. vLLM's random numbers depend on the seed and the position alone, so the tokens
are those that it would sample without a draft, at any temperature.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm._cpu_drafts import DraftModel, Ngrams
from vllm._cpu_features import NGRAM_METHODS
from vllm._cpu_runner import ExtendedRunner
from vllm.v1.outputs import DraftTokenIds


class SpeculatingRunner(ExtendedRunner):  # type: ignore[misc]
    _proposed: Any = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        uses_ngrams = self.vllm_config.speculative_config.method in NGRAM_METHODS
        self._drafter = (Ngrams if uses_ngrams else DraftModel)(self)

    def prepare_inputs(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        """vLLM has laid out each request as if only its last token needed a successor."""
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        scheduled = scheduler_output.scheduled_spec_decode_tokens
        self._drafts = [scheduled.get(name, []) for name in batch.req_ids]
        if not scheduled:
            return batch
        tokens, ends = batch.input_ids.numpy(), batch.query_start_loc_np[1:]
        for draft, end, slot in zip(self._drafts, ends, batch.idx_mapping_np, strict=True):
            if draft:  # the scheduler pads a draft with -1, which is never sampled
                start = end - len(draft) - 1
                tokens[start] = self.req_states.all_token_ids[slot, batch.positions[start]]
                tokens[start + 1 : end] = np.maximum(draft, 0)
        rows = np.array([len(draft) + 1 for draft in self._drafts])
        firsts = np.concatenate([[0], rows.cumsum()]).astype(np.int32)
        within = np.arange(firsts[-1]) - firsts[:-1].repeat(rows)
        return replace(
            batch,
            logits_indices=torch.from_numpy((ends - rows).repeat(rows) + within),
            cu_num_logits=torch.from_numpy(firsts),
            cu_num_logits_np=firsts,
            expanded_idx_mapping=torch.from_numpy(batch.idx_mapping_np.repeat(rows)),
            expanded_local_pos=torch.from_numpy(within.astype(np.int32)),
        )

    def sample(self, hidden_states: Any, input_batch: Any, grammar_output: Any) -> Any:
        if grammar_output and (names := grammar_output.structured_output_request_ids):
            rows = len(grammar_output.grammar_bitmask) // len(names)
            self.structured_outputs_worker.mask_stride = rows
        output, kept, rejected = super().sample(hidden_states, input_batch, grammar_output)
        if any(self._drafts):
            sampled, firsts = output.sampled_token_ids.flatten(), input_batch.cu_num_logits
            offsets = firsts[:-1, None] + torch.arange(max(map(len, self._drafts)) + 1)
            output.sampled_token_ids = sampled[offsets.clamp(max=len(sampled) - 1)]
            pairs = zip(self._drafts, output.sampled_token_ids.tolist(), strict=True)
            right = torch.tensor([_agreed(draft, own) for draft, own in pairs], dtype=kept.dtype)
            kept += right
            rejected -= right
            if output.num_nans is not None:
                output.num_nans = output.num_nans[firsts[:-1]]
        return output, kept, rejected

    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if state:
            batch = state.input_batch
            with torch.inference_mode():
                self._proposed = DraftTokenIds(batch.req_ids, self._drafter.propose(batch))
        return output

    def take_draft_token_ids(self) -> Any:
        proposed, self._proposed = self._proposed, None
        return proposed


def _agreed(draft: list[int], sampled: list[int]) -> int:
    return next((n for n, token in enumerate(draft) if token != sampled[n]), len(draft))
