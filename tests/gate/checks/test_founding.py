"""Three public reports get their finding wherever the unpatched Trainer fails, and the fix ends both."""

import pytest
import transformers

import outsan
from tests import founding
from tests.gate.toys import apply


def fails(run):
    try:
        run()
    except (AttributeError, RuntimeError, TypeError):
        return True
    return False


@pytest.mark.filterwarnings("ignore::outsan.OutsanWarning")
@pytest.mark.parametrize(
    ("case", "needs", "method", "reported"),
    [
        ("a", "Idefics2Config", "evaluate", {"4.40.2": "unsupported-output", "4.47.0": "ragged-output"}),
        ("b", "Gemma2Config", "train", {"4.47.0": "unsupported-output"}),
        ("c", "LlamaConfig", "evaluate", {"4.47.0": "generate-dtype", "5.27.1": "generate-dtype"}),
    ],
    ids=list("ABC"),
)
def test_case(case, needs, method, reported):
    if not hasattr(transformers, needs):
        pytest.skip(f"this version has no {needs}")
    build = getattr(founding, f"case_{case}")
    unpatched_fails = fails(getattr(build(), method))
    trainer = build()
    errors = [finding for finding in outsan.check(trainer).findings if finding.severity == "error"]
    assert bool(errors) == unpatched_fails
    if transformers.__version__ in reported:
        assert [finding.code for finding in errors] == [reported[transformers.__version__]]

    for finding in errors:
        apply(finding, trainer)
    assert outsan.check(trainer).ok
    assert not fails(getattr(trainer, method))
