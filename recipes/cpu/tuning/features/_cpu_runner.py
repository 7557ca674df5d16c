"""Prompt embeddings and custom logits processors without Triton. Added to vLLM by vllm-forge."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors


def _as_on_a_gpu(states: Any) -> Any:
    """A processor is written for vLLM's full runner, which keeps each table on two devices."""
    tables = {
        name: SimpleNamespace(gpu=table, cpu=table, np=table.numpy())
        for name, table in vars(states).items()
        if isinstance(table, torch.Tensor)
    }
    return SimpleNamespace(**vars(states) | tables)


class _PromptEmbeddings:
    """Puts the embeddings that came with a request in place of those of its tokens."""

    def __init__(self, runner: Any) -> None:
        self.requests: dict[str, Any] = {}
        self._model, state = runner.model, runner.model_state
        self._with_media = state.prepare_inputs_embeds if runner.supports_mm_inputs else None
        state.prepare_inputs_embeds = self._embed
        if not self._with_media:
            state.dummy_inputs_embeds = self._blank

    def _blank(self, count: int) -> Any:
        return self._model.embed_input_ids(torch.zeros(count, dtype=torch.int32))

    def _embed(self, media: Any, batch: Any, states: Any) -> Any:
        if self._with_media:
            rows = self._with_media(media, batch, states)
        else:
            rows = self._model.embed_input_ids(batch.input_ids)
        for number, name in enumerate(batch.req_ids):
            if request := self.requests.get(name):
                start, end = batch.query_start_loc_np[number : number + 2]
                done = batch.num_computed_tokens_np[number]
                done -= getattr(request, "prompt_embeds_offset", 0)
                now = slice(done, done + end - start)
                given = request.prompt_embeds[now].to(rows.dtype)
                own = rows[start : start + len(given)]
                if request.prompt_is_token_ids is not None:
                    is_token = torch.tensor(request.prompt_is_token_ids[now], dtype=torch.bool)
                    given = torch.where(is_token.unsqueeze(1), own, given)
                own.copy_(given)
        return rows


class ExtendedRunner(StandaloneCPUModelRunner):  # type: ignore[misc]
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._embeddings = None
        if self.model_config.enable_prompt_embeds and self.is_first_pp_rank:
            self.uses_inputs_embeds, self._embeddings = True, _PromptEmbeddings(self)
        self._processors = build_custom_logits_processors(
            self.vllm_config,
            _as_on_a_gpu(self.req_states),
            self.is_pooling_model,
            self.model_config.logits_processors or (),
        )
        if self.sampler:
            self.sampler.logits_processors += self._processors

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            if self._embeddings and request.prompt_embeds is not None:
                self._embeddings.requests[request.req_id] = request
        for processor in self._processors if scheduler_output.scheduled_new_reqs else ():
            processor.apply_staged_writes()

    def _remove_request(self, req_id: str) -> Any:
        if self._embeddings:
            self._embeddings.requests.pop(req_id, None)
        return super()._remove_request(req_id)
