"""A logits processor such as a user would write. It forbids each token that a text already has."""

from typing import Any

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class NoRepeats(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._tokens = req_states.all_token_ids.gpu

    def apply(self, logits: Any, ctx: Any) -> Any:
        for row, slot, position in zip(logits, ctx.expanded_idx_mapping, ctx.pos, strict=True):
            row[self._tokens[slot, : position + 1].long()] = -float("inf")
        return logits
