"""Equal traces share one XLA program, in a process and through the user's cache folder."""

import copy
import dataclasses
import gc
import os
import types
import weakref
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from agents_tk.core import canonical, program_cache
from agents_tk.core.shared_programs import SharedProgram, sharing
from agents_tk.core.xla_flags import FOLDER_IN_MEMORY
from agents_tk.core.xla_start import programs_in_memory
from exporters.runtime.internals import concrete_functions
from tests.forking import forked
from tests.helpers import all_weights, python, same_weights, small_agent


def trace(factor, variable, jit_compile=True):
    def grow(x):
        return tf.while_loop(lambda x: x < 100, lambda x: [x * factor + variable], [x])[0]

    function = tf.function(grow, jit_compile=jit_compile, autograph=False)
    return function.get_concrete_function(tf.TensorSpec(()))


def name_of(function):
    return canonical.definitions(function)[-1].signature.name


def test_a_name_stands_for_the_ops_and_constants_and_not_for_the_variables():
    one, other = (trace(2.0, tf.Variable(x)) for x in (1.0, 50.0))
    assert name_of(one) == name_of(other) != name_of(trace(3.0, tf.Variable(1.0)))
    programs = [SharedProgram(one), SharedProgram(other)]
    assert [float(x([tf.constant(1.0)])[0]) for x in programs] == [127, 154]
    del programs[0]
    assert float(programs[0]([tf.constant(60.0)])[0]) == 170


def test_equal_branches_are_numbered_in_one_order_in_every_process(monkeypatch):
    """Protobuf gives a node's attributes in any order. With eight, luck would hardly sort them."""
    branch = tf.function(lambda: tf.constant(1.0)).get_concrete_function().function_def
    caller, keys = type(branch)(), "abcdefgh"
    node = caller.node_def.add(name="choose", op="Case")
    for key in reversed(keys):
        node.attr[key].func.name = key

    def definition(name):
        return copy.deepcopy(caller if name == "caller" else branch)

    monkeypatch.setattr(canonical, "function_definition", definition)
    (node,) = canonical.definitions(types.SimpleNamespace(name=b"caller"))[-1].node_def
    assert "".join(node.attr[key].func.name[-1] for key in keys) == "01234567"


def test_an_op_that_xla_lacks_is_named_as_it_was_traced():
    with_text = tf.function(lambda x: tf.as_string(x, name="mine"), jit_compile=True)
    with pytest.raises(tf.errors.OpError, match="mine"):
        SharedProgram(with_text.get_concrete_function(tf.TensorSpec(())))([tf.constant(1.0)])


@pytest.mark.slow
def test_agents_that_differ_by_seed_and_hot_settings_share_a_program_and_are_freed():
    names, weights = [], []
    for arguments in ({"seed": 0}, {"seed": 1, "discount": 0.5}, {"seed": 0}):
        agent = small_agent("CartPole-v1", True, **arguments)
        agent.fit("CartPole-v1", 256, verbose=0)
        names.append(name_of(*concrete_functions(agent.train_function)))
        weights.append(all_weights(agent))
    assert len(set(names)) == 1
    assert [same_weights(weights[0], x) for x in weights[1:]] == [False, True]
    graph = weakref.ref(concrete_functions(agent.train_function)[0].graph)
    del agent
    gc.collect()
    assert graph() is None


JOB = """
import sys, agents_tk, tensorflow as tf
from agents_tk.core.shared_programs import SharedProgram
for factor in map(float, sys.argv[1:]):
    function = tf.function(lambda x: x * factor, jit_compile=True, autograph=False)
    program = SharedProgram(function.get_concrete_function(tf.TensorSpec(())))
    print(int(program([tf.constant(7.0)])[0]))
"""


def job(*factors):
    return list(map(int, forked("-c", JOB, *factors).stdout.split()))


@pytest.mark.slow
def test_an_entry_is_used_again_unless_it_is_damaged_or_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTS_TK_CACHE", str(folder := tmp_path / "cache"))
    assert job(2) == [14]
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o077, entry.stat().st_mode & 0o077) == (0, 0)
    written, good = entry.stat().st_ino, entry.read_bytes()
    assert job(3, 2) == [21, 14]
    assert entry.stat().st_ino == written

    middle = len(good) // 2
    for damaged in (good[:middle], good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]):
        entry.write_bytes(damaged)
        assert job(2) == [14]
        assert entry.read_bytes() != damaged

    # TensorFlow itself refuses another function's program, which shows that it reads the entry.
    (other,) = set(folder.iterdir()) - {entry}
    with zipfile.ZipFile(entry) as own, zipfile.ZipFile(other) as wrong:
        name, data = own.namelist()[0], wrong.read(wrong.namelist()[0])
    with zipfile.ZipFile(entry, "w") as stale:
        stale.writestr(name, data)
    assert job(2) == [14]
    assert not entry.exists()


def run_new_program(factor):
    return float(SharedProgram(trace(factor, tf.Variable(0.0)))([tf.constant(1.0)])[0])


def test_an_entry_is_only_for_the_flags_that_it_was_compiled_with(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTS_TK_CACHE", str(tmp_path))
    tf.io.gfile.makedirs(FOLDER_IN_MEMORY)
    for has_ours, others in [(True, ""), (False, ""), (True, "--xla_cpu_ftz")]:
        monkeypatch.setattr(program_cache, "start", lambda has_ours=has_ours: has_ours)
        monkeypatch.setenv("XLA_FLAGS", others)
        with program_cache.compiling("name"):
            tf.io.write_file(f"{FOLDER_IN_MEMORY}/name.pb", "program")
    assert len(os.listdir(tmp_path)) == 3


def test_copies_of_programs_do_not_pile_up_in_memory():
    tf.io.gfile.makedirs(FOLDER_IN_MEMORY)
    tf.io.write_file(f"{FOLDER_IN_MEMORY}/of_the_users_function.pb", "program")
    assert programs_in_memory()
    assert run_new_program(104.0) == 104
    assert not programs_in_memory()


@dataclasses.dataclass
class Boxed:
    value: object

    def __tf_flatten__(self):
        return (), (self.value,)

    @classmethod
    def __tf_unflatten__(cls, _, values):
        return cls(*values)


def test_each_layout_of_the_arguments_has_a_trace():
    function = tf.function(lambda nest: tf.reduce_sum(tf.nest.flatten(nest)[0]), autograph=False)
    call = sharing(function)
    nests = [1.0, 2.0], [3.0, 4.0], [5, 6], [np.ones(7, "f"), 0.0], {"b": 1.0, "a": 8.0}
    assert [call(nest).numpy() for nest in nests] == [1, 3, 5, 7, 8]
    assert function.experimental_get_tracing_count() == 4
    with pytest.raises(TypeError, match="Received a Boxed"):
        call(Boxed(1.0))


def test_the_entries_that_were_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTS_TK_CACHE", str(tmp_path))
    monkeypatch.setattr(program_cache, "MOST_BYTES", 150_000)
    for age, name in enumerate(["program-1-a.zip", "program-1-b.zip", "notes.zip"], 1):
        (tmp_path / name).write_bytes(bytes(100_000))
        os.utime(tmp_path / name, (10**9 - age,) * 2)
    assert run_new_program(101.0) == 101
    assert len(left := {x.name for x in tmp_path.iterdir()}) == 3
    assert {"program-1-a.zip", "notes.zip"} < left


@pytest.mark.parametrize(("folder", "factor"), [("Off", 102.0), ("file/cache", 103.0)])
def test_programs_run_without_a_cache(tmp_path, monkeypatch, folder, factor):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("AGENTS_TK_CACHE", folder)
    assert run_new_program(factor) == factor
    assert os.listdir(tmp_path) == ["file"]


START = """
import os, agents_tk as atk, keras
atk.PPO("CartPole-v1")
print(os.environ.get("XLA_FLAGS"))
"""


@pytest.mark.slow
def test_tensorflow_starts_quietly_unless_its_logs_are_asked_for():
    quiet = python("-c", START, TF_ENABLE_ONEDNN_OPTS="1")
    assert (quiet.stderr, quiet.stdout.strip()) == ("", os.environ["XLA_FLAGS"])
    assert "I0000" in python("-c", START, TF_CPP_MIN_LOG_LEVEL="0").stderr


@pytest.mark.parametrize(("chosen", "expected"), [({}, "0"), ({"TF_ENABLE_ONEDNN_OPTS": "1"}, "1")])
def test_onednn_is_off_unless_it_is_asked_for(monkeypatch, chosen, expected):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    code = "import os, exporters; print(os.environ['TF_ENABLE_ONEDNN_OPTS'])"
    assert python("-c", code, **chosen).stdout.strip() == expected


def test_real_errors_show_even_if_the_process_dies():
    lines = [
        "I0000 00:00:1.5 7 port.cc:153] oneDNN custom operations are on.",
        "E0000 00:00:1.5 7 cuda_platform.cc:57] failed call to cuInit: UNKNOWN ERROR (303)",
        "=== Source Location Trace: ===",
        "E0000 00:00:1.5 7 cuda_platform.cc:57] failed call to cuInit: CUDA_ERROR_SYSTEM_DRIVER",
        "=== Source Location Trace: ===",
        "F0000 00:00:1.5 7 cpu_feature_guard.cc:9] This CPU lacks AVX.",
    ]
    code = (
        "import os, sys; from exporters.start_up import without_chatter\n"
        "with without_chatter(): print(*sys.argv[1:], sep='\\n', file=sys.stderr); os._exit(1)"
    )
    assert python("-c", code, *lines, check=False).stderr.splitlines() == lines[3:]
