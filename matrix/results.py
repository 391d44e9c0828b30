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
    write(FOLDER / f"{name}.json", run)


def write(path, value):
    """Write JSON so that an interrupt leaves the last whole file to resume from."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)


class Run:
    """The entries of a sweep, of `available` in all. Stored ones count if they had the same `conditions`."""

    def __init__(self, name, available, **conditions):
        stored = load(name)
        resumes = stored and all(stored.get(key) == value for key, value in conditions.items())
        self.entries = stored["entries"] if resumes else {}
        self._name, self._header = name, conditions | {"available": available}

    def add(self, entries):
        self.entries |= entries
        save(self._name, self._header | {"entries": self.entries})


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
