"""A running server, and its clients, while versions and labels change."""

import concurrent.futures
import json
import threading

import numpy as np
import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

import exporters
from exporters import connect_policy, promote, rollback, set_label
from exporters.formats.staging import locked
from exporters.runtime.acting import drawing_from
from exporters.shipping.changes import prune
from tests.exporters.test_serving import post
from tests.forking import forked
from tests.helpers import python
from tests.outsiders import SERVERS, serving, wait_until

pytestmark = pytest.mark.slow


def reaches(url, version):
    policy = connect_policy(url)
    wait_until(lambda: policy.act(1) and policy.version == version)


@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize("given", [".", "models.config"])
def test_changes_drop_no_request_and_each_answer_names_its_version(make_base, kind, given):
    base, stop = make_base("lss"), threading.Event()
    set_label(base, "canary", 2)

    def load(url):
        policy, seen = connect_policy(url, shares={"live": 0.5, "canary": 0.5}, retries=0), set()
        while not stop.wait(0.005):
            state, steps = None, 0
            for _ in range(3):
                last = state and state["version"]
                action, state, info = policy.act_with_info(1, state)
                steps = steps + 1 if info["version"] == last else 1
                assert action == steps * info["version"] == steps * policy.version
                seen.add(policy.version)
        return seen

    with (
        serving(base / given, kind=kind) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        reaches(f"{server.rest}/labels/canary", 2)
        loads = [pool.submit(load, url) for url in (server.rest, server.grpc)]
        try:
            for change, live, canary in [
                (lambda: promote(base, 2), 2, 2),
                (lambda: set_label(base, "canary", 3), 2, 3),
                (lambda: rollback(base), 1, 3),
                (lambda: rollback(base, "canary"), 1, 1),
                (lambda: promote(base, 3), 3, 1),
            ]:
                change()
                reaches(server.rest, live), reaches(f"{server.grpc}/labels/canary", canary)
                assert post(server.rest, {"inputs": {"observation": [1], "state/sum": [0]}})[1][
                    "outputs"
                ]["action"] == [live]
        finally:
            stop.set()
        assert [future.result() for future in loads] == [{1, 2, 3}] * 2


def test_an_episode_keeps_its_version_for_as_long_as_that_is_served(make_base, caplog):
    base = make_base("ls")
    with serving(base) as server:
        policy = connect_policy(server.rest)
        state = policy.act([1, 1, 1])[1]
        promote(base, 2), reaches(server.rest, 2)
        # Another process may go on with it. A row restarts if it is zeroed, or its memory alone.
        state["sum"][1:], state["version"][2] = 0, 0
        action, state = (policy := connect_policy(server.rest)).act([1, 1, 1], state)
        assert (action.tolist(), policy.version.tolist()) == ([2, 2, 2], [1, 2, 2])
        rollback(base), server.wait_for(2, "END")
        assert policy.act([1, 1, 1], state)[0].tolist() == [3, 1, 1]
        assert "Version 2 is no longer served, so 2 episodes" in caplog.text
        assert connect_policy(f"{server.rest}/versions/1").act(1)[1] == {"sum": 1}


def test_labels_come_and_go_and_get_their_shares(make_base):
    base, shares = make_base("ls"), {"live": 0.8, "canary": 0.2}
    with serving(base / "models.config") as server:
        with pytest.raises(ValueError, match="no label 'canary' for 'toy'"):
            connect_policy(server.rest, 0.5, shares=shares)
        set_label(base, "canary", 2)
        wait_until(lambda: urllib3.request("GET", f"{server.rest}-canary").status == 200)
        policy = connect_policy(server.rest, shares=shares)
        with drawing_from(0):
            action, state = policy.act(np.ones(2000))
        assert (action == 2).mean() == pytest.approx(0.2, abs=0.03)
        np.testing.assert_array_equal(policy.act(np.ones(2000), state)[0], 2 * action)
        assert (
            "ask for toy-canary" in post(f"{server.rest}/labels/canary", {"inputs": 1})[1]["error"]
        )
        # A damaged config changes nothing that is served.
        good = (base / "models.config").read_text()
        (base / "models.config").write_text(good[:40])
        make_base("l"), reaches(server.rest, 3)
        assert set(policy.act(np.ones(200))[0].tolist()) >= {2}
        (base / "models.config").write_text(good)
        set_label(base, "canary", None)
        wait_until(lambda: set(policy.act(np.ones(200))[0].tolist()) == {3})


def test_a_damaged_config_starts_no_server(make_base):
    (config := make_base("l") / "models.config").write_text("model_config_list {")
    result = forked(
        "-m", "agents_tk", "serve", config, "--rest-port", 0, "--grpc-port", 0, check=False
    )
    assert (result.returncode, "models.config' is damaged" in result.stderr) == (1, True)


def test_health_and_metrics(make_base):
    with serving(base := make_base("s")) as server:
        root = server.rest.partition("/v1")[0]
        assert urllib3.request("GET", f"{root}/healthz", retries=False).status == 503
        promote(base, 1), server.wait_for(1)
        assert urllib3.request("GET", f"{root}/healthz").json() == {
            "ready": True,
            "live": {"toy": 1},
        }
        good = {"inputs": {"observation": [1], "state/sum": [0]}}
        for url, body in [(server.rest, good)] * 3 + [(server.rest, {}), (f"{server.rest}x", good)]:
            post(url, body)
        connect_policy(server.grpc).act(1)  # With one more request, for the specs.
        path = (base / "monitoring.config").read_text().split('"')[1]
        page = urllib3.request("GET", root + path).data.decode()
    found = {
        (x.name.split(":")[-1].removesuffix("_total"), *x.labels.values()): x.value
        for family in text_string_to_metric_families(page)
        for x in family.samples
    }
    assert path == "/monitoring/prometheus/metrics"
    assert found.items() >= {
        (("request_count", "toy", "OK"), 5),
        (("request_count", "toy", "INVALID_ARGUMENT"), 1),
        (("request_count", "", "NOT_FOUND"), 1),
        (("request_latency_bucket", "toy", "predict", "REST", "+Inf"), 3),
        (("request_latency_bucket", "toy", "predict", "REST", "10"), 0),
        (("request_latency_count", "toy", "Predict", "GRPC"), 2),
        (("agents_tk_version_request_count", "toy", "1"), 5),
        (("agents_tk_live_version", "toy"), 1),
    }


def test_the_client_and_a_rollback_import_no_tensorflow(make_base, tmp_path):
    code = """
import sys, agents_tk.cli, exporters
policy = exporters.connect_policy(sys.argv[1], shares={"live": 1}, log=sys.argv[2])
info = policy.act_with_info(1.5, greedy=False)[2]
policy.log_reward(info["id"], 7)
exporters.rollback(sys.argv[3]), exporters.list_versions(sys.argv[3])
assert not {"tensorflow", "keras", "grpc"} & set(sys.modules)
"""
    with serving(base := make_base("ll")) as server:
        python("-c", code, server.rest, log := tmp_path / "log.jsonl", base)
    (decision,) = exporters.read_decisions(log)
    assert json.loads(log.read_text().splitlines()[0]).items() <= decision.items()
    assert decision.items() >= {("observation", 1.5), ("action", 3), ("version", 2), ("reward", 7)}
    assert decision["probability"] == pytest.approx(0.606531)


@pytest.mark.parametrize("named", ["by a label", "as the base"])
def test_pruning_spares_the_version_that_a_server_was_started_with(make_base, named):
    base = make_base("lll")
    arguments = (base, "--label", "old=1") if named == "by a label" else (base / "1",)
    with serving(*arguments) as server:
        server.wait_for(1)
        prune(base, lambda _: range(4))
        assert [x.number for x in exporters.list_versions(base)] == [1, 3]
        with locked(base / "1", wait=False) as may_write:  # As `convert_policy` does.
            assert may_write
    prune(base, lambda _: range(4))
    assert [x.number for x in exporters.list_versions(base)] == [3]
