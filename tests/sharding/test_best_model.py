"""The gate compares a sharded model with its best checkpoint, and finds nothing where it is loaded."""

import pytest

from tests.launching import rehearse
from tests.sharding.test_rehearse import FSDP, LAUNCH, job, zero  # noqa: F401

BEST = "load_best_model_at_end=True"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["FSDP2", "ZeRO-2", "ZeRO-3"])
def test_a_sharded_best_model(job, kind):  # noqa: F811
    if kind == "FSDP2":
        config = FSDP.format(version=2, state="FULL_STATE_DICT", precision="bf16")
        report = rehearse(job(BEST, yaml=config), *LAUNCH)
    else:
        folder = job(f'{BEST}, deepspeed="job.json"', json=zero(int(kind[-1])))
        report = rehearse(folder, "--ranks=2", "train.py")
    assert (report["status"], report["findings"]) == (0, [])
    assert "best-model" in report["tried"]
    assert "best-model-differs" not in report["skipped"]
