"""A picture of a finished run."""

from collections.abc import Sequence

from shardwise.dist.runtime.world import get_rank
from shardwise.scripting._expert_load import ExpertLoad
from shardwise.scripting._files import StrPath


def plot_run(
    path: StrPath | None,
    losses: Sequence[float],
    *,
    last_step: int | None = None,
    val_loss: float | None = None,
    load: ExpertLoad | None = None,
) -> None:
    """On rank 0, draw the training loss against the step. It needs Matplotlib, which the `examples` extra installs.

    Args:
        path: The file, whose suffix gives the format. With None, nothing is drawn.
        losses: One for each step.
        last_step: The step of the last loss, if the first is not that of step 1.
        val_loss: The validation loss at the end, drawn as a level line.
        load: The experts' load, drawn beside the losses.
    """
    if path is None or get_rank() != 0:
        return
    from matplotlib.figure import Figure  # only here, since it is optional and slow to import

    columns, end = 1 if load is None else 2, 1 + (len(losses) if last_step is None else last_step)
    figure = Figure(figsize=(5.5 * columns, 4), layout="constrained")
    curve = figure.add_subplot(1, columns, 1, xlabel="step", title="loss")
    curve.plot(range(end - len(losses), end), losses, label="training")
    if val_loss is not None:
        curve.axhline(val_loss, color="black", linestyle=":", label="validation, at the end")
    curve.legend()
    if load is not None:
        load.plot(figure.add_subplot(1, columns, 2, title="load per expert"))
    figure.savefig(path)
