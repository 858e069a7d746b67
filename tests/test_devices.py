"""The choice of device, as far as it shows without a GPU."""

import os
import types

import click
import pytest
import tensorflow as tf

import exporters
from agents_tk.cli.reporting import run_reporting_errors
from agents_tk.training import progress
from exporters.runtime import graph_session
from exporters.saving import conversion
from tests import internals
from tests.helpers import DATA, small_agent


def choose(monkeypatch, count, **options):
    """Stands for what `tf.config` has been told, on a host with GPUs."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": count}, gpu_options=options)
    monkeypatch.setattr(graph_session, "runtime_config", lambda: config)


def test_sessions_see_only_the_visible_gpus_and_take_memory_as_they_need_it(monkeypatch):
    choose(monkeypatch, 0)
    assert dict(graph_session.acting_config().device_count) == {"GPU": 0}
    choose(monkeypatch, 1, visible_device_list="2")
    config = graph_session.acting_config()
    assert (config.device_count["GPU"], config.gpu_options.visible_device_list) == (1, "2")
    assert config.gpu_options.allow_growth
    assert dict(graph_session.acting_config(cpu_only=True).device_count) == {"GPU": 0}


def test_a_conversions_reference_answers_come_from_the_cpu(monkeypatch, tmp_path):
    choose(monkeypatch, 1)
    counts, call = [], graph_session.GraphSession.call

    def spy(self, signature, inputs):
        if signature == conversion.GREEDY_SIGNATURE:
            counts.append(internals.config_of(self).device_count["GPU"])
        return call(self, signature, inputs)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(graph_session.GraphSession, "call", spy)
    monkeypatch.setitem(
        conversion.FORMATS, "onnx", conversion.FORMATS["onnx"]._replace(convert=stop)
    )
    with pytest.raises(KeyboardInterrupt):
        exporters.convert_policy(DATA / "version-1" / "run" / "policy", tmp_path, "onnx")
    assert set(counts) == {0}


@pytest.mark.parametrize(("before", "after"), [(None, "true"), ("false", "false")])
def test_the_command_line_lets_memory_grow_unless_told_otherwise(monkeypatch, before, after):
    name = "TF_FORCE_GPU_ALLOW_GROWTH"
    monkeypatch.setattr(os, "environ", {name: before} if before else {})
    monkeypatch.setattr("sys.argv", ["agents-tk", "--debug"])
    run_reporting_errors(click.Command("nothing", params=[click.Option(["--debug"], is_flag=True)]))
    assert os.environ[name] == after


@pytest.mark.parametrize(
    ("devices", "text"), [(["CPU:0"], "the CPU"), (["GPU:0", "GPU:1"], "GPU:0, GPU:1")]
)
def test_training_says_where_it_runs(capsys, devices, text):
    places = {index: f"/job:localhost/device:{name}" for index, name in enumerate(devices)}
    policy = small_agent("CartPole-v1").policy
    replicas = types.SimpleNamespace(devices=places)
    progress.announce(types.SimpleNamespace(replicas=replicas, policy=policy), None)
    assert capsys.readouterr().out.startswith(f"Training on {text}.")
