"""The embedded server's peak memory for one request of 32 MiB, in many shapes. Linux only."""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
import urllib.parse
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
import urllib3
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import agents_tk as atk
import exporters
from exporters.serving.limits import LARGEST_REQUEST

DEEP = 28


class Echo:
    def __init__(self, shape):
        array = exporters.ArraySpec(shape)
        self.spec = exporters.PolicySpec(observation=array, action=array)

    def serve(self, observation, state, action_mask, seed):
        return observation + 1 / 3, state


POLICIES = {
    "CartPole": lambda: atk.PPO("CartPole-v1", seed=0).policy,
    "FrozenLake": lambda: atk.PPO("FrozenLake-v1", seed=0).policy,
    "scalar": lambda: Echo(()),
    "deep": lambda: Echo((1,) * 7),
}
ONE_ROW = '{"inputs":[[0,0,0,0]],'
# The policy, then the text before a repeated item, the item, and the text after.
BODIES = {
    "Rows of zeros": ("CartPole", '{"instances":[', "[0,0,0,0]", "]}"),
    "Columns of short floats": ("CartPole", '{"inputs":[', "[0.1,0.1,0.1,0.1]", "]}"),
    "Named rows": ("CartPole", '{"instances":[', '{"observation":[0,0,0,0]}', "]}"),
    "One category a row": ("FrozenLake", '{"instances":[', "0", "]}"),
    "One number a row, and a long answer": ("scalar", '{"inputs":[', "0", "]}"),
    "Rows 7 lists deep": ("deep", '{"instances":[', "[" * 7 + "0" + "]" * 7, "]}"),
    "Deep lists under an unused key": (
        "CartPole",
        ONE_ROW + '"x":[',
        "[" * DEEP + "]" * DEEP,
        "]}",
    ),
    "Short strings under an unused key": ("CartPole", ONE_ROW + '"x":[', '"ab"', "]}"),
    "`describe`": ("CartPole", '{"signature_name":"describe","inputs":[', "0", "]}"),
}
# The policy, and its input.
TENSORS = {
    "gRPC, rows of zeros": ("CartPole", (LARGEST_REQUEST // 16 - 8, 4)),
    "gRPC, one number a row": ("scalar", (LARGEST_REQUEST // 4 - 32,)),
}


@contextlib.contextmanager
def server(base):
    """Yields the two URLs, and a function that reads the peak so far, in MB."""
    flags = "--rest-port", "0", "--grpc-port", "0"
    command = [sys.executable, "-m", "agents_tk", "serve", base, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:

        def peak():
            status = Path(f"/proc/{process.pid}/status").read_text()
            return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6

        try:
            yield *(process.stdout.readline().decode().split()[1] for _ in range(2)), peak
        finally:
            process.terminate()


def post(url, head, item, tail):
    count = (LARGEST_REQUEST - len(head) - len(tail) + 1) // (len(item) + 1)
    body = head + f"{item}," * (count - 1) + item + tail
    return urllib3.request("POST", f"{url}:predict", body=body, timeout=600, retries=False).status


def predict(url, shape):
    address = urllib.parse.urlsplit(url)
    request = predict_pb2.PredictRequest(model_spec={"name": address.path[1:]})
    request.inputs["observation"].CopyFrom(tf.make_tensor_proto(np.zeros(shape, np.float32)))
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(address.netloc, options) as channel:
        prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 600)
    return "OK"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="A pattern for the requests' titles.")
    only = parser.parse_args().only
    print(
        "| Request | Policy | Status | Idle, MB | Peak, MB | Seconds |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for title, (policy, *request) in (BODIES | TENSORS).items():
            if not re.search(only, title):
                continue
            if not (base := Path(folder, policy)).exists():
                exporters.export_policy(POLICIES[policy](), base)
            with server(base) as (rest_url, grpc_url, peak):
                idle, start = peak(), time.monotonic()
                status = (
                    post(rest_url, *request) if title in BODIES else predict(grpc_url, *request)
                )
                figures = f"{idle:.0f} | {peak():.0f} | {time.monotonic() - start:.0f}"
                print(f"| {title} | {policy} | {status} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
