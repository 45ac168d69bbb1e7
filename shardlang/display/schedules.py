"""A picture of a pipeline's schedule: a row for each rank, and time from left to right."""

from __future__ import annotations

from rich.console import Group
from rich.text import Text

from shardlang.pipelines.schedules import Pass, Schedule

MAX_ROWS = 32
MAX_LABELLED = 400  # units of time
_COLOURS = {  # of even chunks, and of odd ones
    Pass.FORWARD: ("#8ecae6", "#bde0fe"),
    Pass.BACKWARD: ("#a7c957", "#80ed99"),
    Pass.WEIGHTS: ("#ffb703", "#ffd6a5"),
}


def picture(schedule: Schedule, width: int) -> Group:
    """It wraps at `width` characters. A long schedule has only a letter for each unit of time."""
    spans = schedule.timeline()
    units = round(max(span.end for span in spans.values()))
    cell = 2 + len(str(schedule.microbatches - 1)) if units <= MAX_LABELLED else 1
    rows = []
    for actions in schedule.actions[:MAX_ROWS]:
        row = Text(no_wrap=True)
        for action in actions:
            (start, end), chunk = spans[action], action.stage // schedule.ranks
            letter, size = action.kind.value.lower() if chunk % 2 else action.kind.value, round(end - start) * cell
            row.append(".".ljust(cell) * (round(start) - len(row) // cell), "dim")
            label = f"{letter}{action.microbatch}".ljust(size) if cell > 1 else letter * size
            row.append(label, f"black on {_COLOURS[action.kind][chunk % 2]}")
        rows.append(row.append(".".ljust(cell) * (units - len(row) // cell), "dim"))
    step = max((width - len("rank 00  ")) // cell, 1) * cell
    lines = []
    for start in range(0, units * cell, step):
        lines += [Text(f"rank {rank:<3} ") + row[start : start + step] for rank, row in enumerate(rows)] + [Text()]
    chunks = f" of {schedule.chunks} stages each" if schedule.chunks > 1 else ""
    title = f'"{schedule.name}" on {schedule.ranks} ranks{chunks}, with {schedule.microbatches} micro-batches'
    legend = "F forward, B backward" + (" to the input, W to the weights" if schedule.splits_backward else "")
    legend += ", lower case for every second stage of a rank" if chunks else ""
    live = ", ".join(map(str, schedule.live[:MAX_ROWS]))
    figures = f"{schedule.idle_share:.1%} idle; the most forward passes that each rank keeps: {live}"
    more = [Text(f"and {schedule.ranks - MAX_ROWS} more ranks")] if schedule.ranks > MAX_ROWS else []
    return Group(Text(title, "bold"), *lines[:-1], *more, Text(legend), Text(figures))
