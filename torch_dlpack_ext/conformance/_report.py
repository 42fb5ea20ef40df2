"""What a check found."""

import dataclasses
import json

BREACH, CRASH, WRONG_VALUE, HAZARD, NOTE = "breach", "crash", "wrong value", "hazard", "note"
_SEVERITIES = (CRASH, WRONG_VALUE, BREACH, HAZARD, NOTE)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that a rule noticed."""

    severity: str
    """"crash" (or hang), "wrong value" and "breach" fail the check; "hazard" and "note" do not."""
    rule: str
    """Such as "import.malformed"."""
    case: str
    """The input that the rule tried."""
    message: str
    """What happened."""
    remedy: str
    """What the table should do instead."""

    @property
    def fails(self) -> bool:
        """Whether its severity fails the check."""
        return self.severity in (BREACH, CRASH, WRONG_VALUE)

    def __str__(self) -> str:
        remedy = f" Remedy: {self.remedy}." if self.remedy else ""
        return f"{self.severity:11} {self.rule} [{self.case}]: {self.message}.{remedy}"


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of check(). It is true if the table passed."""

    target: str
    """What was checked."""
    cases: int
    """How many were run."""
    findings: tuple[Finding, ...]
    """In the order in which the cases ran."""

    @property
    def passed(self) -> bool:
        """Whether no finding fails."""
        return not any(finding.fails for finding in self.findings)

    def __bool__(self) -> bool:
        """So that `assert check(...)` means what it says."""
        return self.passed

    def to_json(self) -> str:
        """Return the fields and `passed` as a JSON object."""
        return json.dumps({"passed": self.passed, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        ordered = sorted(self.findings, key=lambda finding: _SEVERITIES.index(finding.severity))
        counts = ", ".join(f"{s}: {sum(f.severity == s for f in ordered)}" for s in _SEVERITIES)
        verdict = "PASSED" if self.passed else "FAILED"
        return "\n".join(
            [*map(str, ordered), f"{self.target} {verdict} ({self.cases} cases; {counts})"]
        )
