"""The workflow of docs/sign-off.md, from the first rejection to two signatures."""

import csv
import re
import subprocess

from tests.running import CHECKOUT
from tests.signoff.conftest import SMALL, list_outcomes, make_waiver, read_files, require_program


def replace_gpu(machines):
    machines["gpu03"].gpus[2].update(Serial="1659999", UUID="GPU-99999999-0000-4000-8000-0")


def verify_manually(run):
    """Run the documented commands for a vendor who has not installed this package."""
    require_program("sha256sum")
    page = (CHECKOUT / "docs/sign-off.md").read_text()
    (script,) = (s for s in re.findall(r"```sh\n(.*?)```", page, re.S) if "sha256sum" in s)
    return subprocess.run(["bash", "-e", "-c", script], cwd=run.directory, capture_output=True)


def test_reject_repair_retest_waive_sign_verify_and_detect_tampering(site, cli, sign, verify):
    site.write_target(expect={**SMALL["expect"], "kernel": ">=6"})
    site.mutate_machines = downgrade_kernel
    first = site.run(faults=["slow-link@gpu02/mlx5_3", "gpu-missing@gpu03"])
    assert (first.verdict, first.status) == ("rejected", 1)
    with (first.directory / "parts.csv").open() as file:
        parts = {row["node"]: row for row in csv.DictReader(file)}
    assert parts.keys() == {"gpu02", "gpu03", "gpu04"}
    assert parts["gpu02"]["device"] == "mlx5_3:1"
    assert "GUID" in parts["gpu02"]["part"]
    assert sign(first, "buyer").status == 0  # The record of the claim.
    untouched = read_files(first.directory)

    site.mutate_machines = lambda machines: (downgrade_kernel(machines), replace_gpu(machines))
    second = site.retest(first)
    assert second.verdict == "rejected"
    assert set(second.get_results("failed")) == {("host.kernel", "gpu04")}
    assert list(second.report["retest"]["kept"]) == ["gpu01"]
    assert read_files(first.directory) == untouched
    difference = cli("diff", first.directory, second.directory).output
    assert re.search(r"Fixed faults:\n.*gpu03.*\n.*gpu02 mlx5_3:1", difference), difference
    assert "serial 1659999" in difference

    site.write_target(
        expect={**SMALL["expect"], "kernel": ">=6"},
        waivers=[make_waiver("host.kernel", nodes="gpu04")],
    )
    last = site.retest(second)
    assert (last.verdict, last.status) == ("accepted", 0), last.output
    assert {node for _, node in last.get_results("waived")} == {"gpu04"}
    assert list(last.report["retest"]["kept"]) == ["gpu01", "gpu02", "gpu03"]
    assert "serial 1659999" in last.output

    assert (sign(last, "buyer").status, sign(last, "vendor").status) == (0, 0)
    checked = verify(last, "--signed-by=buyer@example.com", "--signed-by=vendor@example.com")
    assert checked.status == 0, checked.output
    assert checked.output.count("good signature") == 2
    assert verify_manually(last).returncode == 0, verify_manually(last)
    replay = site.replay(last, target=last.directory / "target.yaml")
    assert list_outcomes(replay) == list_outcomes(last)
    assert "a different target" not in replay.output
    assert verify(last).status == 0

    (last.directory / "extra.txt").write_text("added later")
    assert verify_manually(last).returncode != 0
    (last.directory / "extra.txt").unlink()
    log = last.directory / "evidence/logs/00001.log"
    log.write_text(log.read_text().replace("2", "3"))
    tampered = verify(last)
    assert tampered.status == 1
    assert "changed: evidence/logs/00001.log" in tampered.output
    assert verify_manually(last).returncode != 0
    assert sign(last, "unlisted").status == 1
    assert "has changed since it was signed" in site.retest(last).output


def downgrade_kernel(machines):
    machines["gpu04"].host["kernel"] = "5.15.0-1"
