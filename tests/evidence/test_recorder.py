import time
from concurrent.futures import ThreadPoolExecutor

from pytest_fabric.config.loader import load_target
from pytest_fabric.core.requests import ProbeRequest
from pytest_fabric.evidence.journal import Journal
from pytest_fabric.evidence.metadata import RunMetadata
from pytest_fabric.evidence.recorder import Recorder


class SlowNodes:
    def __init__(self):
        self.probed = []

    def execute(self, requests, deliver):
        for request in requests:
            self.probed.append(request.node)
            time.sleep(0.05)
            deliver(request, {"node": request.node})


def test_concurrent_requests_probe_each_node_once(tmp_path):
    nodes = SlowNodes()
    journal = Journal.create(tmp_path, RunMetadata.model_construct(), load_target("local").redact)
    recorder = Recorder(journal, nodes)
    requests = ["ab", "ba", "bc", "ca"]
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = pool.map(
            recorder.execute_requests, [[ProbeRequest(n, "later", {}) for n in w] for w in requests]
        )
    assert ["".join(answer["node"] for answer in item) for item in answers] == requests
    assert sorted(nodes.probed) == ["a", "b", "c"]
