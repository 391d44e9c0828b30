"""Write the table in docs/caches.md from the results of tests/caches/test_round_trip.py.

python -m matrix.cache_table FOLDER    # which holds one JUnit report a cell, such as 4.57.xml
"""

import re
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

PAGE = Path(__file__).parent.parent / "docs" / "caches.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
# From the worst outcome to the best. A kind is marked by the worst among its scenarios.
MARKS = {"failed": "**fails**", "original": "own", "cacheless": "yes", "skipped": ""}


def outcomes(report):
    """For each kind, the outcomes of its scenarios."""
    kinds = defaultdict(set)
    for case in ElementTree.parse(report).iter("testcase"):
        properties = {item.get("name"): item.get("value") for item in case.iter("property")}
        failed = case.find("failure") is not None or case.find("error") is not None
        if "kind" in properties:
            kinds[properties["kind"]].add("failed" if failed else properties.get("oracle", "skipped"))
    if not kinds:
        sys.exit(f"{report} has no results of test_round_trip.py.")
    return kinds


def table(folder):
    def version(report):
        return [int(number) for number in re.findall(r"\d+", report.stem)] or [sys.maxsize]

    cells = {report.stem: outcomes(report) for report in sorted(folder.glob("*.xml"), key=version)}
    rows = [["kind (model)", *cells], ["---"] * (len(cells) + 1)]
    for kind in dict.fromkeys(kind for results in cells.values() for kind in results):
        marks = [
            next((MARKS[o] for o in MARKS if o in results[kind]), "not run") for results in cells.values()
        ]
        rows.append([kind, *marks])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(Path(sys.argv[1])), PAGE.read_text()))
