"""Choose the task of each output from the graph and the data, and never from a name."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from castguard.base.errors import InputError
from castguard.verify.tasks.base import Evidence, Task, TooLittle
from castguard.verify.tasks.choices import Classify, Ctc, Tokens
from castguard.verify.tasks.detect import Detect
from castguard.verify.tasks.segment import Segment
from castguard.verify.tasks.signals import Audio, Embed

log = logging.getLogger(__name__)

# The more particular first.
_TASKS: tuple[type[Task], ...] = (Detect, Tokens, Segment, Ctc, Classify, Audio, Embed)


def choose_tasks(
    evidence: Evidence, free: Sequence[str], stated: Mapping[str, Sequence[str]], notes: list[str]
) -> Iterator[Task]:
    """Yield a task for each output that suits one. Each fallback is added to `notes`.

    `stated` gives the outputs that each stated task may take, and `free` those left to castguard.
    """
    taken = set(stated.get("tensor", ()))
    for is_stated in (True, False):
        for kind in _TASKS:
            names = stated.get(kind.name, ()) if is_stated else free
            before = len(taken)
            for name in names:
                left = [other for other in dict.fromkeys([*names, *free]) if other not in taken]
                try:
                    task = kind.fit(name, left, evidence, is_stated) if name in left else None
                except TooLittle as reason:
                    taken.add(name)
                    notes.append(f"{name!r} is judged as a tensor, not by {kind.name}: {reason}.")
                    continue
                if task is not None:
                    log.info("%s is judged by %s", ", ".join(task.outputs), task.name)
                    taken.update(task.outputs)
                    yield task
            if is_stated and names and len(taken) == before:
                shapes = (f"{n!r} is {list(evidence.examples[0][n].shape)}" for n in names[:4])
                cause = f"--task {kind.name} suits no output ({', '.join(shapes)})"
                raise InputError(cause, "Name another task, or state a budget such as --max-error.")
