"""Megabytes a second of 84x84x4 frames from one process to another. Run it on an idle machine.

A turn sends a batch and waits for the answer. The receiver reads every byte of it.
"""

import multiprocessing
import os
import socket
import statistics
import time

import numpy as np

from agents_tk_client.addresses import parse_address
from agents_tk_client.links import LINKS
from agents_tk_client.wire import Kind, Message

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


def seconds(link, frames, room, expected):
    started = time.perf_counter()
    if link is None:
        np.copyto(room, frames)
        return time.perf_counter() - started
    link.send(Message(Kind.EPISODES, "", {"observation": frames}))
    if int(link.receive().text) != expected:
        raise RuntimeError("The frames have changed on their way.")
    return time.perf_counter() - started


def main():
    links = [None, connect(f"shm://benchmark-{os.getpid()}"), connect("tcp://127.0.0.1:0")]
    print(f"| Frames a batch | Memory copy | Shared memory | TCP | Shared / TCP |\n{'|---' * 5}|")
    for count in (64, 256, 2048):
        frames = np.random.default_rng(0).integers(0, 256, (count, 84, 84, 4), np.uint8)
        arguments = frames, np.empty_like(frames), checksum(frames)
        turns = [[seconds(link, *arguments) for link in links] for _ in range(TURNS)]
        copy, shared, tcp = (
            frames.nbytes / 1e6 / statistics.median(x) for x in zip(*turns, strict=True)
        )
        print(f"| {count:,} | {copy:,.0f} | {shared:,.0f} | {tcp:,.0f} | {shared / tcp:.1f} |")
    for link in links[1:]:
        link.send(Message(Kind.STOP))


if __name__ == "__main__":
    main()
