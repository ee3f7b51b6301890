"""The differential-privacy budget that a public export spends."""

from pydantic import Field

from medcss.records import Record

DELTA = 1e-5

MIN_EPSILON = 0.01

MAX_EPSILON = 100.0


class PrivacyBudget(Record):
    """(ε, δ) for adding or removing one patient, over all structures of one step."""

    epsilon: float = Field(ge=MIN_EPSILON, le=MAX_EPSILON)
    delta: float = Field(default=DELTA, gt=0, lt=1)

    def __str__(self) -> str:
        return f"epsilon {self.epsilon:g}, delta {self.delta:g}"
