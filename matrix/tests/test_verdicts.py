import pytest

from matrix import verdicts

KNOWN = [{"models": ["old"], "trials": ["generate"], "error": "KeyError"}]


def entry(trial="generate", **steps):
    return {"build": None, "trials": {trial: {"alone": None, "train": None, "warnings": []} | steps}}


@pytest.mark.parametrize(
    ("name", "result", "fault"),
    [
        ("new/causal", entry(outsan=None), None),
        ("new/causal", entry(outsan="Wrong: logits"), "Wrong: logits"),
        ("new/causal", entry(alone="KeyError"), "no exception says why"),
        ("new/causal", {"lost": "killed by SIGSEGV", "trials": {}}, "SIGSEGV"),
        ("old/causal", entry(alone="KeyError: 1"), None),
        ("old/causal", entry(alone="TypeError"), "no exception says why"),
        ("old/causal", entry("forward", alone="KeyError"), "no exception says why"),
        ("old/causal", entry(outsan=None), "now runs by itself"),
        ("old/causal", entry(outsan="KeyError"), "generate, outsan: KeyError"),
        ("new/causal", entry("predict", stock="RuntimeError", errors=["ragged-output"]), None),
        ("new/causal", entry("predict", stock="RuntimeError", errors=[]), "check missed"),
        ("new/causal", entry("predict", train="RuntimeError", stock=None, errors=[]), "check missed"),
        ("new/causal", entry("predict", stock="Wrong: rows", errors=[], warnings=["non-batch-output"]), None),
        ("new/causal", entry("predict", stock="Wrong: rows", errors=[]), "check missed"),
        ("new/causal", entry("predict", stock=None, errors=["train-step"]), "false error train-step"),
    ],
)
def test_only_a_listed_failure_of_the_model_itself_is_excused(name, result, fault):
    found = " ".join(verdicts.faults(name, result, KNOWN))
    assert fault in found if fault else not found


def test_every_exception_is_bounded_and_has_a_reason():
    for exception in verdicts.read("exceptions.toml")["exception"]:
        assert all(exception[key] for key in ("models", "trials", "transformers", "error", "reason"))
    assert verdicts.known_exceptions({"transformers": "3.0.0", "torch": "2.2.0"}) == []


def test_a_kind_of_cache_that_the_core_set_lacks_is_named():
    entries = {"a/causal": entry(caches=["Old"]), "b/causal": entry(caches=["Old", "New"])}
    assert verdicts.caches_outside(entries, ["a"]) == {"New": "b"}
