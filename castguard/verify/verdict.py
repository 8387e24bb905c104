"""The sentence that says whether a graph passed."""

from collections.abc import Sequence

from castguard.base.formats.report import Check, Stage


def verdict_of(checks: Sequence[Check], blame: str = "") -> tuple[bool, str]:
    """`blame` follows the name of the backend that failed."""
    if failure := next((check for check in checks if check.is_failure), None):
        what = "Over budget" if failure.status == "ran" else "Refused"
        return False, f"{what} on {failure.backend}{blame}; {failure.detail}"
    ran = [check for check in checks if check.status == "ran"]
    worst = max(ran, key=lambda check: check.error or 0)
    return True, f"Within budget on {' and '.join(check.backend for check in ran)}; {worst.detail}"


def verdict_of_stages(stages: Sequence[Stage]) -> tuple[bool, str]:
    """It blames the pass since which the final graph's first failure has been there."""
    if stages[-1].failure:
        return False, f"The pass {stages[-1].name!r} failed: {stages[-1].failure}"
    checked = [stage for stage in stages if stage.checks]
    failed = next((check.backend for check in checked[-1].checks if check.is_failure), None)
    culprit = checked[-1]
    for stage in reversed(checked):
        if not any(check.backend == failed and check.is_failure for check in stage.checks):
            break
        culprit = stage
    when = "after" if culprit is checked[0] else "since"
    return verdict_of(checked[-1].checks, f" {when} the pass {culprit.name!r}")
