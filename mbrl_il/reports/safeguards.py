"""What a run's rows say of its baseline and its limits, in words."""

from mbrl_il.metrics import Row


def describe_safeguards(rows: list[Row]) -> list[str]:
    """One sentence for each thing that there is to say. None for a run with neither option."""

    def total(key: str) -> int | None:
        counts = [row[key] for row in rows if key in row]
        return sum(counts) if counts else None

    said, last = [], rows[-1] if rows else {}
    if (crossed := total("limits/crossings")) is not None:
        said.append(f"{_steps(crossed)} crossed a limit while the run learned.")
    if (evaluated := total("eval/crossings")) is not None:
        evaluated += total("final/crossings") or 0
        said.append(f"{_steps(evaluated)} crossed one in evaluation.")
    if logged := total("limits/logged_crossings"):
        said.append(f"{_steps(logged)} of the logs crossed a limit.")
    if (handed := total("limits/hand_overs")) is not None:
        to = "baseline, in whole or in part" if "baseline/kept" in last else "planned policy"
        said.append(f"{_steps(handed)} {'were' if handed > 1 else 'was'} handed over to the {to}.")
    if last.get("baseline/kept"):
        said.append(
            "No policy has been shown to beat the baseline, so the agent is the baseline's copy, "
            f"whose actions differ from it by {last['baseline/copy_error']:.2%} on average."
        )
    elif "final/baseline_return" in last:
        said.append(
            f"On the same fresh starts, the baseline gets {last['final/baseline_return']:.4g}."
        )
    elif "baseline/kept" in last:
        said.append(
            "The agent is a learned policy, which the training data rates above the baseline."
        )
    return said


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}" if count else "No step"
