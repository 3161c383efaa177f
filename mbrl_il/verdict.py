"""What holds a run back. Rows carry it, so an agent, a command and a report all read the same."""

from dataclasses import dataclass

from mbrl_il.metrics import Row

HEADLINES = {
    "none": "Nothing measurable holds this run back.",
    "steps": "This run needs more steps.",
    "memory": "Too little memory holds this run back.",
    "model": "The model holds this run back.",
    "planner": "The planner holds this run back.",
    "exploration": "Too little exploration holds this run back.",
    "unknown": "It is not known how good this policy is.",
}


@dataclass(frozen=True)
class Verdict:
    """`str()` gives it in words."""

    cause: str  # a key of HEADLINES
    evidence: str
    advice: str  # the next thing to try

    def __str__(self) -> str:
        return f"{self.headline} {self.evidence} {self.advice}"

    @property
    def headline(self) -> str:
        return HEADLINES[self.cause]

    def row(self) -> Row:
        words = {"verdict/evidence": self.evidence, "verdict/advice": self.advice}
        return {"bottleneck": self.cause} | words

    @staticmethod
    def of(rows: list[Row]) -> "Verdict":
        """That of the last row."""
        last = rows[-1] if rows else {}
        if last.get("bottleneck") in HEADLINES and {*UNJUDGED.row()} <= last.keys():
            return Verdict(last["bottleneck"], last["verdict/evidence"], last["verdict/advice"])
        return UNJUDGED


UNJUDGED = Verdict(
    "unknown",
    "No round of this run has been judged.",
    "Train it further with track_regret on, or measure its return on the system.",
)
