"""The results of sweeps on disk: one JSON file for each cell or release, with JUnit XML beside it."""

import json
from pathlib import Path
from xml.etree import ElementTree

FOLDER = Path(__file__).parent.parent / "build" / "matrix"
DRIFT = FOLDER.with_name("drift")


def load(name):
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def save(name, run):
    FOLDER.mkdir(parents=True, exist_ok=True)
    draft = FOLDER / f"{name}.draft"
    draft.write_text(json.dumps(run))
    draft.replace(FOLDER / f"{name}.json")  # An interrupt leaves the last whole file to resume from.


def write_junit(name, entries, faults):
    """One test case an entry: failed if it has faults, skipped if its model could not be built."""
    suite = ElementTree.Element("testsuite", name=name, tests=str(len(entries)))
    for key, entry in entries.items():
        case = ElementTree.SubElement(suite, "testcase", classname=f"sweep.{name}", name=key)
        if faults[key]:
            ElementTree.SubElement(case, "failure", message=faults[key][0]).text = "\n".join(faults[key])
        elif entry["build"]:
            ElementTree.SubElement(case, "skipped", message=entry["build"])
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.ElementTree(suite).write(FOLDER / f"{name}-sweep.xml", encoding="utf-8", xml_declaration=True)


def suite_report(name):
    """Where pytest writes its own JUnit XML for a cell."""
    return FOLDER / f"{name}-tests.xml"
