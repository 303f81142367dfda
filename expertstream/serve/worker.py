"""The queue of jobs, and the one thread that runs the model."""

import threading
from collections import deque
from collections.abc import Callable

from expertstream.model import Model
from expertstream.serve.answering import answer
from expertstream.serve.failures import ApiError, as_api_error, stopping
from expertstream.serve.job import Job


class Worker:
    """Jobs run whole and in order: taking turns would only make them evict each other's experts."""

    def __init__(self, model: Model, record: Callable[[Job], None]) -> None:
        self._model, self._record = model, record
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition()
        self.running: Job | None = None
        self.draining = False
        self._thread = threading.Thread(target=self._work, name="expertstream-model", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, job: Job) -> None:
        with self._changed:
            if self.draining:
                raise stopping()
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job, reason: ApiError) -> None:
        """A job that has ended is left as it is."""
        job.cancel(reason)
        with self._changed:
            if job in self._waiting:
                self._waiting.remove(job)
                job.error = reason
                self._end(job)

    def drain(self) -> None:
        """Refuse all but the running job."""
        with self._changed:
            self.draining = True
            for job in list(self._waiting):
                self.cancel(job, stopping())
            self._changed.notify()

    def interrupt(self) -> None:
        if job := self.running:
            job.cancel(stopping())

    def close(self) -> None:
        self.drain()
        self.interrupt()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self.draining)
                if self.draining:
                    return
                self.running = self._waiting.popleft()
            self._run(self.running)

    def _run(self, job: Job) -> None:
        job.queued_seconds = job.age
        try:
            answer(self._model, job)
        except Exception as error:
            job.error = as_api_error(error)
        self.running = None
        self._end(job)

    def _end(self, job: Job) -> None:
        self._record(job)
        job.end()
