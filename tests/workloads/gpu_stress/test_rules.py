from itertools import permutations

import pytest

from pytest_fabric.workloads.gpu_stress.parse import CopyResult
from pytest_fabric.workloads.gpu_stress.rules import check_p2p_copies
from pytest_fabric.workloads.gpu_stress.thresholds import StressThreshold


@pytest.mark.parametrize("slow", [{"GPU0"}, {"GPU0", "GPU1", "GPU2"}])
def test_slow_copy_does_not_mask_corrupt_copy(slow):
    pairs = permutations(("GPU0", "GPU1", "GPU2"), 2)
    copies = {pair: CopyResult(10.0 if slow & set(pair) else 200.0, 0) for pair in pairs}
    copies["GPU2", "GPU0"] = CopyResult(10.0, 3)
    (finding,) = check_p2p_copies(copies, StressThreshold(100, "GB/s", "the target"))
    assert finding.code == "p2p-copy-mismatch"
