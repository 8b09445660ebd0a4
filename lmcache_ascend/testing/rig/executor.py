"""The executor that the rig gives to vLLM's EngineCore. It runs all the ranks in this process."""

import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from vllm.distributed.kv_transfer.kv_connector import utils
from vllm.v1 import outputs

from lmcache_ascend.testing.rig.batch import Batch, Work
from lmcache_ascend.testing.rig.compat import build, since
from lmcache_ascend.testing.rig.requests import Request
from lmcache_ascend.testing.rig.worker import Worker


class WrongKV(AssertionError):
    """The model read bytes that it had not written for that prefix."""


class _Pending(Future[Any]):
    """A step's reply. The device runs the step only once the engine waits for it."""

    def __init__(self, wait: Callable[[], Any]) -> None:
        super().__init__()
        self._wait = wait

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._wait())
        return super().result()


class Executor:
    def __init__(
        self, vllm_config: Any, workers: list[Worker], requests: Mapping[str, Request]
    ) -> None:
        parallel, drafter = vllm_config.parallel_config, vllm_config.speculative_config
        self.vllm_config = vllm_config
        self.is_sleeping = False
        self.max_concurrent_batches = parallel.pipeline_parallel_size
        if getattr(vllm_config.scheduler_config, "async_scheduling", False):
            self.max_concurrent_batches = max(2, self.max_concurrent_batches)
        self._workers = workers
        self._tensor_ranks = parallel.tensor_parallel_size
        self._output_rank = len(workers) - self._tensor_ranks
        self._has_drafter = drafter is not None
        self._batch = Batch(requests, drafter.num_speculative_tokens if drafter else 0)
        self._aggregator: Any = None
        self._drafts: dict[str, list[int]] = {}
        self._failed_loads: set[str] = set()

    def init_kv_output_aggregator(self, connector_or_count: Any) -> None:
        aggregator, ranks = utils.KVOutputAggregator, len(self._workers)
        if hasattr(aggregator, "from_connector"):
            self._aggregator = aggregator.from_connector(connector_or_count, ranks)
        else:
            self._aggregator = aggregator(connector_or_count or ranks)

    def get_kv_connector_handshake_metadata(self) -> list[dict[Any, Any] | None]:
        replies: list[dict[Any, Any] | None] = []
        for worker in self._workers:
            metadata = pickle.loads(pickle.dumps(worker.call("get_handshake_metadata")))
            replies.append(None if metadata is None else {self._key(worker.rank): metadata})
        return replies

    def _key(self, rank: int) -> Any:
        """A rank's key in the handshake. On 0.22 the ranks of different stages share keys."""
        if since("0.23"):
            return divmod(rank, self._tensor_ranks)
        return rank % self._tensor_ranks if since("0.22") else rank

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        message = pickle.dumps(scheduler_output)
        batch = self._batch.plan(scheduler_output)
        if self._has_drafter:
            self._drafts = {work.request.id: self._batch.propose(work) for work in batch}
        waits = [worker.execute(message, batch, self._output(batch)) for worker in self._workers]
        self._pending = _Pending(lambda: self._collect([wait() for wait in waits], batch))
        if non_block or (not since("0.11") and self.max_concurrent_batches > 1):
            return self._pending
        return self._pending.result()

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return self._pending if non_block else self._pending.result()

    def take_draft_token_ids(self) -> Any:
        return outputs.DraftTokenIds(list(self._drafts), list(self._drafts.values()))

    def collective_rpc(self, method: str, *arguments: Any, **keywords: Any) -> list[None]:
        if method == "synchronize_device":
            for worker in self._workers:
                worker.synchronize()
        return [None] * len(self._workers)

    def sleep(self, level: int = 1) -> None:
        self.is_sleeping = True
        for worker in self._workers:
            worker.synchronize()
            worker.call("unregister_kv_caches")

    def wake_up(self, tags: list[str] | None = None) -> None:
        self.is_sleeping = False
        for worker in self._workers:
            worker.call("restore_kv_caches")

    def reset_mm_cache(self) -> None:
        pass

    def reset_encoder_cache(self) -> None:
        pass

    def _output(self, batch: list[Work]) -> Any:
        ids = [work.request.id for work in batch]
        return build(
            outputs.ModelRunnerOutput,
            req_ids=ids,
            req_id_to_index={request_id: index for index, request_id in enumerate(ids)},
            sampled_token_ids=[work.sampled for work in batch],
            spec_token_ids=[self._drafts[i] for i in ids] if self._has_drafter else None,
            logprobs=None,
            prompt_logprobs_dict={},
            pooler_output=[],
        )

    def _collect(self, replies: list[Any], batch: list[Work]) -> Any:
        output = replies[self._output_rank]
        if self._aggregator is not None:
            output = self._aggregator.aggregate(replies, self._output_rank)
        self._check_reads(output, batch)
        return output

    def _check_reads(self, output: Any, batch: list[Work]) -> None:
        """Raises WrongKV for a wrong read, unless the request's load was reported as failed.

        vLLM discards what such a request computes, until it starts the request over.
        """
        results = getattr(output, "kv_connector_output", None)
        invalid = getattr(results, "invalid_block_ids", None) or set()
        wrong: dict[str, str] = {}
        for worker in self._workers:
            reads = worker.model.wrong_reads if worker.model else []
            wrong |= {read.work.request.id: f"rank {worker.rank}: {read}" for read in reads}
            reads.clear()
        for work in batch:
            if invalid and any(not invalid.isdisjoint(table) for table in work.tables):
                self._failed_loads.add(work.request.id)
            elif work.request.id not in wrong:
                self._failed_loads.discard(work.request.id)
        for request_id in wrong.keys() - self._failed_loads:
            raise WrongKV(wrong[request_id])
