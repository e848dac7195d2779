"""What a verdict covers, wherever that is less than the run that was asked about."""

from fedkeel.analysis.figures import Figures
from fedkeel.analysis.frozen import ROUND


def coverage(verdict: Figures) -> tuple[str, ...]:
    if verdict.training is not None:
        return ("The loss curves downwards and has no one minimiser, so the verdict rests on short runs.",)
    (curvature, place), local, work = verdict.point, verdict.local, verdict.plan.work
    notes = []
    if verdict.plan.problem.personal:
        notes.append(
            "The verdict does not cover personal arrays. Its figures are for one model that all share."
        )
    if verdict.plan.settings.compression is not None:
        trial = "A trial run had it." if verdict.can_pilot else "The verdict does not cover it."
        notes.append(f"The radius is that of rounds without compression. {trial}")
    if place == "the best model found":
        notes.append(
            "No minimiser was found. The outcome may be separated, or the loss may have no lowest point; a "
            "penalty cures both. On a network or a large model the search may just have run out of rounds."
        )
    if curvature.sampled_rows is not None:
        notes.append(
            f"Curvature was measured on at most {curvature.sampled_rows} rows of each client, which tends to "
            "overstate L and δ. Give rows= for more."
        )
    if curvature.pooled_only:
        notes.append(
            "The sites gave totals. L, each site's figures and the map need their Hessians: by_site."
        )
    if local.obstacle:
        return (*notes, "The curvature describes the problem, and holds for any method.")
    if not curvature.problem.simulated and not verdict.everywhere:
        notes.append("No run from the start was tried, since at real sites it would cost as much as the run.")
    if work.scheduled:
        notes.append("The radius is for the first step of the schedule, held fixed.")
    if not local.steady:
        notes.append(
            f"The method's rule changes from round to round. The radius is that of round {ROUND}, repeated, "
            "and does not cover the others."
        )
    if not local.linear:
        notes.append(
            "The method clips or rescales its updates. The radius covers only the last stretch, where they "
            "are small; a run that is unstable there may still hover close by."
        )
    if local.held and not verdict.can_pilot:
        notes.append("The clients' curvature was held at this model, although their local steps leave it.")
    if work.weight_decay:
        notes.append(
            "With weight decay the run settles at the minimiser of the penalised loss, not of this one."
        )
    if curvature.flat_directions and place == "the minimiser":
        notes.append(
            "The loss is flat in some direction, so it has many minimisers. A run stays where it starts "
            "along that direction."
        )
    return tuple(notes)
