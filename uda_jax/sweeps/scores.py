"""A sweep's results, gathered over seeds and tasks."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

from uda_jax.sweeps.definition import Task
from uda_jax.sweeps.runs import Plan, Result, Row, Run


@dataclasses.dataclass(frozen=True)
class Scores:
    plan: Plan
    results: dict[Run, Result]
    checkpoint: str

    def accuracies(self, row: Row, tasks: Sequence[Task]) -> list[float]:
        """In percent. Each is a mean over `tasks`, for a seed that has them all."""
        return self._by_seed(row, tasks, lambda it: 100 * it.accuracy[self.checkpoint] if it.accuracy else None)

    def validator_scores(self, row: Row, tasks: Sequence[Task]) -> list[float]:
        return self._by_seed(row, tasks, lambda result: result.score)

    def finished_seeds(self, row: Row, tasks: Sequence[Task]) -> int:
        return len(self._by_seed(row, tasks, lambda result: 0))

    def chosen(self, label: str) -> Row | None:
        """The one setting for all tasks that the validator likes best. No target label takes part."""
        return self._best(label, self.validator_scores)

    def oracle(self, label: str) -> Row | None:
        return self._best(label, self.accuracies)

    def settings_of(self, label: str) -> list[Row]:
        return [row for row in self.plan.rows if row.label == label and row.setting]

    def _best(self, label: str, values_of: Callable[[Row, Sequence[Task]], list[float]]) -> Row | None:
        """Of the settings that have all their runs."""
        sweep = self.plan.sweep
        values = {row: values_of(row, sweep.tasks) for row in self.settings_of(label)}
        means = {row: statistics.mean(each) for row, each in values.items() if len(each) == len(sweep.seeds)}
        return max(means, key=means.__getitem__, default=None)

    def _by_seed(self, row: Row, tasks: Sequence[Task], value_of: Callable[[Result], float | None]) -> list[float]:
        means = []
        for seed in self.plan.sweep.seeds:
            results = (self.results.get(Run(row, task, seed)) for task in tasks)
            values = [value for result in results if result and (value := value_of(result)) is not None]
            if len(values) == len(tasks):
                means.append(statistics.mean(values))
        return means
