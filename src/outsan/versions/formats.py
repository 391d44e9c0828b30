"""The matrix as text for people, and in the forms that programs and CI systems read."""

from __future__ import annotations

import json
from xml.etree import ElementTree

from outsan.gate.checks.finding import printable
from outsan.gate.report.formats import command, junit_document
from outsan.versions.releases import between, numbers
from outsan.versions.results import Matrix, Result

JSON_FORMAT = 1
_WHY_WIDTH = 90


def as_text(matrix: Matrix) -> str:
    baseline = matrix.results[0]
    others = sorted(matrix.results[1:], key=lambda result: numbers(result.transformers))
    rows = [["transformers", "accelerate", "verdict", "first cause"]]
    for result in (baseline, *others):
        why = printable(_why(result))
        why = why if len(why) <= _WHY_WIDTH else why[: _WHY_WIDTH - 3] + "..."
        verdict = "baseline" if result is baseline and result.verdict == "same" else result.verdict
        rows.append([printable(result.transformers), printable(result.accelerate), verdict, why])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    paragraphs = [
        "\n  ".join([printable(result.transformers), *lines])
        for result in (baseline, *others)
        if (lines := _details(result)) and (result is baseline or baseline.verdict == "same")
    ]
    ending = _changes(matrix)
    if baseline.compared and baseline.verdict == "same":
        ending.insert(
            0, f"Compared: {', '.join(baseline.compared)}. In 'a against b', a is the baseline's value."
        )
    return "\n\n".join(filter(None, [*paragraphs, "\n".join(table), "\n".join(ending)]))


def as_json(matrix: Matrix) -> str:
    document = {
        "format": JSON_FORMAT,
        "target": matrix.target,
        "ok": matrix.status == 0,
        "environments": [result.to_dict() for result in matrix.results],
        "bisection": [{"same": a.transformers, "changed": b.transformers} for a, b in matrix.changes],
    }
    return json.dumps(document, indent=2)


def as_junit(matrix: Matrix) -> str:
    """One test case per environment. `unknown` is an error, since a skipped case would count as a pass."""
    suite = ElementTree.Element("testsuite", name="outsan matrix", tests=str(len(matrix.results)))
    for result in matrix.results:
        name = printable(f"transformers {result.transformers}")
        case = ElementTree.SubElement(suite, "testcase", classname="outsan.matrix", name=name)
        tag = {"same": "system-out", "unknown": "error"}.get(result.verdict, "failure")
        message = (
            {} if result.verdict == "same" else {"message": printable(f"{result.verdict}: {_why(result)}")}
        )
        ElementTree.SubElement(case, tag, message).text = "\n".join(_details(result))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(_changes(matrix))
    return junit_document(suite)


def as_github(matrix: Matrix) -> str:
    commands = [
        command(
            "notice" if result.verdict == "same" else "error",
            "\n".join(_details(result)) or f"Compared: {', '.join(result.compared)}.",
            title=printable(f"outsan matrix: transformers {result.transformers} {result.verdict}"),
        )
        for result in matrix.results
    ]
    return "\n".join(
        [*commands, *(command("notice", line, title="outsan bisect") for line in _changes(matrix))]
    )


FORMATS = {"text": as_text, "json": as_json, "junit": as_junit, "github": as_github}


def _why(result: Result) -> str:
    return result.reason or "; ".join(dict.fromkeys(each.cause for each in result.differences))


def _details(result: Result) -> list[str]:
    lines = [f"{result.verdict}: {result.reason}"] if result.reason else []
    cause = None
    for each in result.differences:
        if each.cause != cause:
            lines.append(f"first cause: {(cause := each.cause)}")
        lines.append(f"  {each.kind} {each.path}: {each.message}")
    for finding in result.findings:
        place = f" at {finding['path']}" if finding["path"] else ""
        lines.append(f"check: {finding['severity']} {finding['code']}{place}")
    return [printable(line) for line in (*lines, *(f"note: {note}" for note in result.notes))]


def _changes(matrix: Matrix) -> list[str]:
    lines = []
    for same, other in matrix.changes:
        changed = f"{other.transformers} ({other.verdict})"
        line = f"The verdict changes between {same.transformers} (same) and {changed}."
        if unknown := between(same.transformers, other.transformers):
            line += f" The releases between them could not be compared: {', '.join(unknown)}."
        lines.append(printable(line))
    return lines
