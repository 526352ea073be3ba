"""The name by which the commands evaluate a Pareto model."""

from sumfit.pareto.task_batches import evaluate_tasks as evaluate_tasks
