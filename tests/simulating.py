"""Both ends of a connection in one process."""

import concurrent.futures
import contextlib
import sys
import uuid

import numpy as np
import pytest

import agents_tk as atk
from agents_tk.collectors.opening import open_collector
from agents_tk.envs.source import EnvSource
from agents_tk.external.hello import read_hello
from agents_tk_client import Client, EpisodeBuffer
from agents_tk_client.spec import as_given, parse_spec
from agents_tk_client.wire import Kind, Message
from tests import internals

SIMPLE = {"observation": {"shape": [1]}, "action": {"choices": 2}}
NEEDS_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
SCHEMES = ["tcp", pytest.param("shm", marks=NEEDS_LINUX)]


def free_address(scheme):
    return "tcp://127.0.0.1:0" if scheme == "tcp" else f"shm://test-{uuid.uuid4().hex[:12]}"


def env_spec(spec):
    return read_hello(Message(Kind.HELLO, internals.hello_of(Client(spec))), "").spec


class Desk:
    """A trainer that is worked by hand: it answers only during `call`, and learns nothing."""

    def __init__(self, simulators, agent, length):
        self.simulators, self.agent, self.length = simulators, agent, length
        self.collector = open_collector(
            agent, EnvSource(simulators, agent.spec), [], None, None, None
        )
        self.collector.attach(length, None)
        self.carry, self.rollouts = self.collector.start(None), []

    def call(self, function, *arguments):
        """Returns what a client's call does. After each rollout the weights move."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            future = pool.submit(function, *arguments)
            while not concurrent.futures.wait([future], 0.005).done:
                if self.collector.wait(self.length):
                    self.carry, rollout = self.collector.collect(self.carry, self.length, None)
                    self.rollouts.append(rollout)
                    disturb(self.agent, len(self.rollouts))
        return future.result()

    def join(self, spec=SIMPLE, **options):
        client = Client(spec, self.simulators.address, seed=0, **options)
        assert (result := self.call(client.connect)), result
        return client


@contextlib.contextmanager
def desk_for(agent, length, scheme="tcp", **options):
    with atk.Simulators(free_address(scheme), **options) as simulators:
        yield Desk(simulators, agent, length)


def disturb(agent, seed):
    generator = np.random.default_rng(seed)
    for weight in agent.policy.weights:
        if weight.trainable or weight.name == "mean":
            std = 1 / np.sqrt(np.prod(weight.shape[:-1], initial=16))
            weight.assign_add(generator.normal(0, std, weight.shape).astype("float32"))


class Noise:
    """Instances that show anything, and whose episodes end by chance."""

    def __init__(self, spec, instances, seed=0):
        self.spec, self.instances = parse_spec(spec), instances
        self.generator, self.state, self.first = np.random.default_rng(seed), None, None
        self.observation, self.mask = self.show()

    def show(self):
        def draw(leaf):
            shape = (self.instances, *leaf.shape)
            if leaf.dtype.kind == "f":
                return self.generator.normal(0, 2, shape).astype(np.float32)
            return self.generator.integers(leaf.minimum, leaf.maximum, shape, leaf.dtype, True)

        mask, counts = None, self.spec.choice_counts()
        if self.spec.is_masked:
            mask = self.generator.random((self.instances, counts.sum())) < 0.6
            mask[:, np.cumsum(counts) - 1] = True
        return as_given({key: draw(x) for key, x in self.spec.observation.items()}), mask

    def play(self, client, steps):
        """Returns the arrays of a batch."""
        episodes = EpisodeBuffer()
        for _ in range(steps):
            decision = client.act(self.observation, self.state, self.mask, first=self.first)
            self.observation, self.mask = self.show()
            terminated, truncated = self.generator.random((2, self.instances)) < 0.1
            ends = terminated, truncated, self.observation
            episodes.add(decision, np.ones(self.instances), *ends, next_action_mask=self.mask)
            self.state, self.first = decision.state, terminated | truncated
        return {name: np.array(array) for name, array in episodes.take().items()}
