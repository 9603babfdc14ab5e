"""Averages a sweep's results over tasks, and chooses the best settings."""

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
        """Returns the mean accuracy over `tasks`, in percent, for each seed that has a result for all of them."""
        return self._by_seed(
            row, tasks, lambda result: 100 * result.accuracy[self.checkpoint] if result.accuracy else None
        )

    def validator_scores(self, row: Row, tasks: Sequence[Task]) -> list[float]:
        return self._by_seed(row, tasks, lambda result: result.score)

    def finished_seeds(self, row: Row, tasks: Sequence[Task]) -> int:
        return len(self._by_seed(row, tasks, lambda result: 0))

    def chosen(self, label: str) -> Row | None:
        """Returns the method's setting with the best mean validator score over all tasks. No target label is used."""
        return self._best(label, self.validator_scores)

    def oracle(self, label: str) -> Row | None:
        """Returns the method's setting with the best mean accuracy, which needs target labels."""
        return self._best(label, self.accuracies)

    def settings_of(self, label: str) -> list[Row]:
        return [row for row in self.plan.rows if row.label == label and row.setting]

    def _best(self, label: str, values_of: Callable[[Row, Sequence[Task]], list[float]]) -> Row | None:
        """Returns the setting with the highest mean value, among those that have a value for every task and seed."""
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
