"""Part of report.json."""

from castguard.report.record import Record


class Probes(Record):
    pass
