"""One whole evaluation: the task's evaluation data on every host, then `on_eval` on the leader."""

import json

from quadriga.train.core.errors import TaskError, TrainingError, user_traceback
from quadriga.train.core.gang import Gang
from quadriga.train.core.media import Image, Text
from quadriga.train.models.layout import Leaves
from quadriga.train.reporting.history import job_event
from quadriga.train.reporting.observer import Observer
from quadriga.train.run.eval_checks import check_watched
from quadriga.train.run.media_messages import media_messages
from quadriga.train.run.on_eval import Evaluation, call_on_eval
from quadriga.train.run.stop_request import Interrupted, StopRequest
from quadriga.train.step.evaluation import Measured, measured, under_set
from quadriga.train.step.trainer import Trainer
from quadriga.v1 import job_pb2, trainer_pb2
from quadriga.wire.metric_names import EVAL, EVAL_INITIAL


class Evaluating:
    def __init__(
        self, trainer: Trainer, gang: Gang, observer: Observer, stop: StopRequest, *, saves: bool
    ) -> None:
        """An error in `on_eval` ends only a job that `saves`. Another would lose its steps."""
        self._trainer, self._gang, self._observer, self._stop = trainer, gang, observer, stop
        self._saves, self._has_measured = saves, False
        self._errors_told: set[str] = set()
        self.error: BaseException | None = None
        """Why an evaluation failed. Every rank has it, so the gang can save and then raise it."""

    def at(self, step: int) -> Evaluation | None:
        """Returns None after a stop or an `error`. Every rank gets the same values."""
        spec, is_first = self._trainer.plan.spec, not self._has_measured
        if (found := self._measure(step)) is None:
            return None
        evaluation, error = self._with_on_eval(step, found)
        shown = self._shown_by_data(step)
        if error:
            return self._failed(step, error, Evaluation(found.values, shown))
        if evaluation is None:
            return None
        evaluation = evaluation._replace(media=shown + evaluation.media)
        try:
            check_watched(spec, evaluation.values)
        except TaskError as unknown_metric:
            if is_first and step < spec.steps:  # Little is lost yet, and the job could never stop.
                self.error = unknown_metric
                return None
            return self._failed(step, unknown_metric, evaluation)
        return evaluation

    def at_start(self) -> Evaluation | None:
        """Evaluates the first weights. The history has no step 0, so it is named for step 1."""
        if (evaluation := self.at(0)) is None:
            return None
        for item in evaluation.media:
            item.step, item.name = 1, _initial(item.name)
        return evaluation._replace(values={_initial(n): v for n, v in evaluation.values.items()})

    def _measure(self, step: int) -> Measured | None:
        plan = self._trainer.plan
        rolls_out = any(loader.source.is_rollout for loader in plan.data.eval_sets.values())
        # The first one compiles, and a rollout makes many examples in silence. Both may take long.
        is_slow = not self._has_measured or (rolls_out and not plan.spec.hang_timeout_seconds)
        if is_slow:
            self._observer.on_phase(trainer_pb2.PHASE_PREPARING)
        by_set = {}
        for name in plan.data.eval_sets:
            calls = []
            for call in self._trainer.evaluate(name, step, self._stop.is_set):
                if call.should_stop:
                    return None
                calls.append(call)
                if not is_slow:
                    self._observer.on_progress(step - 1)
            by_set[name] = Measured.of(calls)
        self._has_measured = True
        return measured(by_set)

    def _shown_by_data(self, step: int) -> tuple[job_pb2.Media, ...]:
        plan, shown = self._trainer.plan, dict[str, Image | Text]()
        for name, loader in plan.data.eval_sets.items():
            own = loader.source.take_shown()
            shown |= under_set(name, {f"{EVAL}/{key}": item for key, item in own.items()})
        return tuple(media_messages(shown, step, plan.spec) if self._gang.is_leader else ())

    def _with_on_eval(
        self, step: int, found: Measured
    ) -> tuple[Evaluation | None, BaseException | None]:
        """Returns the evaluation or the error, and after a stop neither."""
        plan = self._trainer.plan
        if plan.task.on_eval is None:
            return Evaluation(found.values), None
        # It reports no progress and may compile at any call, so it gets the long time limit.
        self._observer.on_phase(trainer_pb2.PHASE_PREPARING)
        leaves: Leaves = {}
        if plan.task.on_eval_takes("model"):
            leaves = self._trainer.copy_of_eval_model(keep=self._gang.is_leader)
        evaluation: Evaluation | None = None
        error: BaseException | None = None
        if self._gang.is_leader:
            try:
                with self._stop.interrupting():
                    evaluation = call_on_eval(plan, leaves, step, found)
            except Interrupted:
                pass
            except (Exception, SystemExit) as raised:
                error = raised
        if self._gang.size == 1:
            return evaluation, error
        own = json.dumps([evaluation and evaluation.values, error and user_traceback(error)])
        values, failure = json.loads(self._gang.first_text(own if self._gang.is_leader else ""))
        if failure is not None:  # Whichever rank is heard first then names the user's line.
            return None, TrainingError(failure)
        return evaluation or (None if values is None else Evaluation(values)), None

    def _failed(self, step: int, error: BaseException, rest: Evaluation) -> Evaluation | None:
        """Returns the `rest` of the evaluation if training goes on."""
        if self._saves:
            self.error = error
            return None
        if repr(error) not in self._errors_told:
            self._errors_told.add(repr(error))
            cause = user_traceback(error)
            message = f"on_eval failed at step {step}, and training goes on.\n{cause}"
            self._observer.on_event(job_event(job_pb2.JOB_EVENT_KIND_ON_EVAL_FAILED, step, message))
        return rest


def _initial(name: str) -> str:
    return name.replace(EVAL, EVAL_INITIAL, 1)
