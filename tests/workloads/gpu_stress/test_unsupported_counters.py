"""Port counter files that exist but hold no value."""

import pytest


@pytest.mark.parametrize(
    ("reading", "prefixes", "outcome"),
    [
        ({"error": "EINVAL"}, "counters/", "passed"),
        ("N/A (no PMA)", "counters/", "passed"),
        ({"error": "EINVAL"}, ("counters/", "hw_counters/"), "not-applicable"),
        ({"error": "EIO"}, "counters/", "unknown"),
    ],
)
def test_unsupported_counter_is_skipped_and_read_error_is_unknown(
    create_site, reading, prefixes, outcome
):
    simulated_site = create_site(nodes="gpu01")
    for port in simulated_site.machines["gpu01"].rdma.values():
        port.update({key: reading for key in port if key.startswith(prefixes)})
    assert simulated_site.get_result("cuda_runs").passes
    assert simulated_site.get_result("port_errors").outcome == outcome
