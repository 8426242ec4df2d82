"""One thing that a review has to say."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    # The config key that it is about, and where that or its cause was written.
    key: str | None = None
    line: int | None = None


def in_order(findings: list[Finding]) -> list[Finding]:
    ranks = {"error": 0, "warning": 1, "info": 2}
    return sorted(dict.fromkeys(findings), key=lambda f: (ranks[f.severity], f.line or 0))
