"""Megabytes a second of 84x84x4 frames from one process to another. Run it on an idle machine.

A turn sends a batch and waits for the answer. The receiver reads every byte of it. The batch is
either one finished array, or steps of 16 instances that are laid end to end as `Client.send` does.
"""

import itertools
import multiprocessing
import os
import socket
import statistics
import time

import numpy as np

from agents_tk_client.addresses import parse_address
from agents_tk_client.links import LINKS
from agents_tk_client.wire import Kind, Message, Scattered

TURNS = 41


def checksum(frames):
    return int(np.bitwise_xor.reduce(frames.reshape(-1).view(np.int64)))


def receive(listener, address):
    link = LINKS[address.scheme](listener.accept()[0], 600)
    link.greet(address)
    while (message := link.receive()).kind != Kind.STOP:
        link.send(Message(Kind.SUCCESS, str(checksum(message.arrays["observation"]))))
    link.close()


def connect(text):
    listener, address = parse_address(text).listen()
    multiprocessing.Process(target=receive, args=[listener, address], daemon=True).start()
    family, place = address.endpoint()
    (connection := socket.socket(family)).connect(place)
    link = LINKS[address.scheme](connection, 600)
    link.take_greeting(link.receive())
    return link


def seconds(link, frames, target, expected):
    started = time.perf_counter()
    if link is None:
        frames.copy_to(target) if isinstance(frames, Scattered) else np.copyto(target, frames)
        return time.perf_counter() - started
    link.send(Message(Kind.EPISODES, "", {"observation": frames}))
    if int(link.receive().text) != expected:
        raise RuntimeError("The frames have changed on their way.")
    return time.perf_counter() - started


def main():
    links = [None, connect(f"shm://benchmark-{os.getpid()}"), connect("tcp://127.0.0.1:0")]
    print(f"| Batch | Frames | Memory copy | Shared memory | TCP | Shared / TCP |\n{'|---' * 6}|")
    for kind, count in itertools.product(("One array", "Steps"), (64, 256, 2048)):
        frames = np.random.default_rng(0).integers(0, 256, (count, 84, 84, 4), np.uint8)
        places = list(np.arange(count).reshape(16, -1).T)
        batch = Scattered([frames[rows] for rows in places], places) if kind == "Steps" else frames
        arguments = batch, np.empty_like(frames), checksum(frames)
        turns = [[seconds(link, *arguments) for link in links] for _ in range(TURNS)]
        speeds = [frames.nbytes / 1e6 / statistics.median(x) for x in zip(*turns, strict=True)]
        cells = " | ".join(f"{number:,.0f}" for number in (count, *speeds))
        print(f"| {kind} | {cells} | {speeds[1] / speeds[2]:.1f} |")
    for link in links[1:]:
        link.send(Message(Kind.STOP))


if __name__ == "__main__":
    main()
