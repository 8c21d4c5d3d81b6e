"""Workers that take batches from a queue and run the cascade on them."""

from concurrent.futures import Future, ThreadPoolExecutor

from chipnode.protocol.validation import MAX_DETAIL_LENGTH
from chipnode.recognition.batch import Batch
from chipnode.recognition.cascade import CascadeResults, ResultCode
from chipnode.server.decision_publisher import DecisionPublisher
from chipnode.server.scheduling.admission import AdmissionController
from chipnode.server.scheduling.cost_model import Clock, CostModel
from chipnode.server.scheduling.queue import Request, RequestQueue, stack_requests
from chipnode.server.scheduling.scheduler import Scheduler
from chipnode.utils.errors import ChipnodeError


class InferenceJob:
    """One run of the cascade on a batch.

    Args:
        cost_model: The cost model, and thus the bundle, that all the requests share.
        requests: The batch. The attribute of this name is reordered to match the rows of the results.
        clock: The clock of the deadlines.
        scheduler: Detects overload for admission control. It must be `None` if the job runs in another thread.
    """

    def __init__(self, cost_model: CostModel, requests: list[Request], clock: Clock, scheduler: Scheduler | None):
        self.cost_model = cost_model
        self._clock = clock
        self.requests, self._stacks = stack_requests(requests)
        self.admission = AdmissionController(cost_model, self.requests, clock, scheduler)
        self.inferred_at = 0.0
        """The time at which the cascade finished."""

    def run(self) -> CascadeResults:
        """Run the cascade and return its results."""
        results = self.cost_model.recognizer.infer_batch(Batch(self._stacks), self.admission)
        self.inferred_at = self._clock()
        return results


class InferenceWorker:
    """A worker that serves a queue in the node's thread, one batch at a time.

    Args:
        queue: The queue to serve.
        budget_s: The default latency budget, which limits the duration of a batch.
        decision_publisher: Publishes the results and rejections.
        clock: The clock of the deadlines.
    """

    def __init__(
        self, queue: RequestQueue, budget_s: float, decision_publisher: DecisionPublisher, clock: Clock
    ) -> None:
        self.queue = queue
        self.scheduler = Scheduler(queue, budget_s)
        self._decision_publisher = decision_publisher
        self._clock = clock

    def serve_batch(self) -> None:
        """Reject expired requests as `late`, then run the cascade on the next batch and publish its decisions."""
        self._reject_expired()
        if self.queue.chip_count:
            self._run_batch(*self.scheduler.pop_next_batch(self._clock()))

    def close(self) -> None:
        """Reject every queued request as `late`."""
        if requests := self.queue.drain():
            self._decision_publisher.publish_rejections(requests, "late", "overload")

    def _reject_expired(self) -> None:
        expired_requests, reason = self.scheduler.pop_expired(self._clock())
        if expired_requests:
            self._decision_publisher.publish_rejections(expired_requests, "late", reason)

    def _run_batch(self, cost_model: CostModel, requests: list[Request]) -> None:
        job = InferenceJob(cost_model, requests, self._clock, self.scheduler)
        try:
            results = job.run()
        except Exception as error:
            chip_requests = [chip_request for request in requests for chip_request in request.split_into_chips()]
            if len(chip_requests) == 1:
                self._publish_error(chip_requests, error)
            else:
                for chip_request in chip_requests:  # Retry singly, so that only the failing chip is rejected.
                    self._run_batch(cost_model, [chip_request])
        else:
            self._publish_results(job, results)

    def _publish_results(self, job: InferenceJob, results: CascadeResults) -> None:
        started_at = self._clock()
        self._decision_publisher.publish_results(job.requests, job.cost_model.recognizer, results)
        job.admission.report_costs(
            job.inferred_at, self._clock() - started_at, results.code.tolist().count(ResultCode.RECOGNIZED)
        )

    def _publish_error(self, requests: list[Request], error: Exception) -> None:
        # A user-supplied graph can raise `ChipnodeError` for a chip. Any other exception is an internal error.
        if isinstance(error, ChipnodeError):
            self._decision_publisher.publish_rejections(
                requests, "invalid", "unsupported", f"a level failed on this chip: {error}"[:MAX_DETAIL_LENGTH]
            )
        else:
            self._decision_publisher.publish_rejections(
                requests, "invalid", "internal", self._decision_publisher.error_log.log_error(error)
            )


class BackgroundWorker(InferenceWorker):
    """A worker that serves heavy chips one at a time in a second thread, so that they do not block other chips.

    That thread only runs the cascade. The queue, the cost models and the sockets belong to the node's thread.
    The arguments are those of `InferenceWorker`.
    """

    def __init__(
        self, queue: RequestQueue, budget_s: float, decision_publisher: DecisionPublisher, clock: Clock
    ) -> None:
        super().__init__(queue, budget_s, decision_publisher, clock)
        self.running_job: tuple[InferenceJob, Future[CascadeResults]] | None = None
        self._executor = ThreadPoolExecutor(1)

    def serve_batch(self) -> None:
        """Publish a finished job's result, reject expired requests, and start the next job if none is running."""
        if self.running_job and self.running_job[1].done():
            self._collect_result()
        self._reject_expired()
        if self.queue.chip_count and not self.running_job:
            self._run_batch(*self.scheduler.pop_next_batch(self._clock(), max_chips=1))

    def close(self) -> None:
        """Wait for the running job and publish its result, then reject every queued request as `late`."""
        self._collect_result()
        self._executor.shutdown()
        super().close()

    def _run_batch(self, cost_model: CostModel, requests: list[Request]) -> None:
        (request,) = requests
        # Admission control would reject it too, but only after validating and preprocessing the pixels.
        required_s = cost_model.costs[0](1)
        remaining_s = request.deadline - self._clock()
        if required_s > remaining_s:
            detail = (
                f"a chip of this size needs about {required_s * 1000:.0f} ms, "
                f"but {remaining_s * 1000:.0f} ms of its budget remained; raise `budget_ms`"
            )
            self._decision_publisher.publish_rejections(requests, "late", "budget", detail)
        else:
            job = InferenceJob(cost_model, requests, self._clock, None)
            self.running_job = job, self._executor.submit(job.run)

    def _collect_result(self) -> None:
        """Block until the running job, if any, has finished, and publish its decision."""
        if self.running_job:
            job, future = self.running_job
            self.running_job = None
            try:
                results = future.result()
            except Exception as error:
                self._publish_error(job.requests, error)
            else:
                self._publish_results(job, results)
