"""One report from the facts of several ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from outsan.gate.checks.evaluation.facts import Evaluated, Evaluation
from outsan.gate.checks.finding import Finding
from outsan.gate.checks.raised import Raised
from outsan.gate.checks.ranks.facts import BadConfig, OnlyOnRanks, Replica, Replicas, Stuck
from outsan.gate.checks.script.facts import Exited, Finished, ScriptRaised
from outsan.gate.checks.step.facts import Stepped, Training
from outsan.gate.journal import STAGES, Journal, Missing
from outsan.gate.report import verdict
from outsan.gate.report.judging import in_order, judge
from outsan.gate.report.report import Report

# These say best what is wrong with a sharded save, although one process does not have them.
_KEPT = ("save-step", "reload-differs", "distributed-step")


def judge_ranks(
    journals: Sequence[Journal], stuck: Stuck | None, in_one_process: Callable[[], Journal]
) -> Report:
    """Judge each rank, and then the ranks together.

    Where ranks fail, or a stage cannot run on their shards, the script is tried again `in_one_process`.
    That tells which failures need several ranks, and finds the fixes, which takes retries.
    """
    reports = [judge(_without_false_alarms(journal)) for journal in journals]
    found: dict[tuple[str, str], Finding] = {}
    for rank, report in enumerate(reports):
        for finding in report.findings:
            kept = found.setdefault((finding.code, finding.path), finding)
            found[finding.code, finding.path] = dataclasses.replace(kept, ranks=(*kept.ranks, rank))
    findings, across = list(found.values()), Journal()
    skipped = {code: reason for report in reversed(reports) for code, reason in report.skipped.items()}
    tried, notes = {*reports[0].tried, "ranks"}, [note for report in reports for note in report.notes]
    obstacles = [obstacle for report in reports for obstacle in report.obstacles]

    failures = [
        each
        for each in findings
        if each._cause and (each.severity == "error" or len(each.ranks) < len(journals))
    ]
    has_left = any(each.of(ScriptRaised) or each.of(Exited) or each.of(Finished) for each in journals)
    if stuck:  # After a failure on one rank, the others can only wait for it.
        across.add(Missing(Stuck, "a rank fails first") if failures or has_left or obstacles else stuck)
    across += _replicas(journals)

    is_sharded = any(fact.kind is Training and "shard" in fact.reason for fact in journals[0].of(Missing))
    if (failures or is_sharded) and not any(journal.of(BadConfig) for journal in journals):
        alone = judge(in_one_process())
        causes = {each._cause: each for each in reversed(alone.findings)}
        for failure in failures:
            if same := causes.get(failure._cause):
                findings[findings.index(failure)] = dataclasses.replace(same, ranks=failure.ranks)
            elif failure.code not in _KEPT:
                findings.remove(failure)
                across.add(OnlyOnRanks(failure))
        # A script may need its ranks, so a failure that only one process has makes that run void.
        shared = bool(failures) and all(each._cause in causes for each in failures)
        if shared or not any(each._cause for each in alone.findings):
            known = {each.code for each in findings}
            findings += [each for each in alone.findings if each.code not in known]
            skipped = {code: reason for code, reason in alone.skipped.items() if code in skipped}
            tried |= {*alone.tried}
            obstacles += [each for each in alone.obstacles if each.codes]
            notes.append("What the ranks could not try was tried in one process.")

    together = judge(across)
    if any(each.code == "ranks-differ" for each in together.findings):  # A checkpoint is then rank 0's alone.
        findings = [each for each in findings if each.code != "resume-differs" or 0 in each.ranks]
    findings = in_order([*findings, *together.findings])
    codes = {finding.code for finding in findings}
    return dataclasses.replace(
        reports[0],
        findings=tuple(findings),
        skipped={
            code: reason for code, reason in {**skipped, **together.skipped}.items() if code not in codes
        },
        tried=tuple(stage for stage in STAGES if stage in tried),
        notes=tuple(dict.fromkeys(notes)),
        obstacles=verdict.merged([*obstacles, *together.obstacles]),
        overwrites=tuple(sorted({path for report in reports for path in report.overwrites})),
    )


def _without_false_alarms(journal: Journal) -> Journal:
    """A dry run lacks DDP's wrapper and the other ranks. Its failure is void if the real loop passes."""
    kept, real = Journal(), {Training: Stepped, Evaluation: Evaluated}
    causes = {fact.failure.gist for fact in journal.of(Raised)}
    for fact in journal:
        if isinstance(fact, Training | Evaluation) and (failure := fact.failure):
            at_once = not (fact.outcomes if isinstance(fact, Training) else fact.steps or fact.cured_by_patch)
            passes = (
                any(isinstance(each, real[type(fact)]) for each in journal) and failure.gist not in causes
            )
            if (at_once and passes) or failure.text.endswith("has no attribute 'module'"):
                fact = Missing(type(fact), "a step by itself fails without the other ranks")
        kept.add(fact)
    return kept


def _replicas(journals: Sequence[Journal]) -> Iterator[Replicas | Missing]:
    """For each step that all ranks have taken, their weights after it, and those of rank 0 before."""
    if any(fact.part == "step" for journal in journals for fact in journal.of(Raised)):
        # DDP averages nothing in the step before it complains of an unused weight.
        yield Missing(Replicas, "a training step fails")
        return
    steps = list(zip(*(journal.of(Replica) for journal in journals), strict=False))
    for before, after in pairwise(steps):
        if {replica.step for replica in after} == {before[0].step + 1}:
            yield Replicas(before[0], after)
