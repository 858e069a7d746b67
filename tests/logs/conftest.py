import numpy as np
import pandas as pd
import pytest

import agents_tk as atk

ITEMS = ["007", "hat", "scarf"]
NAMES = {"observation": ["age", "country"], "action": "item", "reward": "click", "propensity": "p"}


def click_rate(age, country, item):
    """The film is best for the young, the scarf in Norway, and else the hat."""
    is_liked = ((item == "007") & (age < 40)) | ((item == "scarf") & (country == "NO"))
    return np.where(is_liked, 0.8, np.where(item == "hat", 0.4, 0.1))


def shop(rows, seed=0, chances=(0.2, 0.6, 0.2)):
    generator = np.random.default_rng(seed)
    age, country = generator.choice([20.0, 60.0], rows), generator.choice(["DE", "NO"], rows)
    item = generator.choice(3, rows, p=chances)
    frame = pd.DataFrame({"age": age, "country": country, "item": np.take(ITEMS, item)})
    click = generator.random(rows) < click_rate(age, country, frame["item"])
    return frame.assign(click=click, p=np.take(chances, item))


def read(frame, **options):
    return atk.read_dataset(frame, **NAMES | options)


def corridor(episodes, seed=0):
    """Three places. Going on costs 1, and from the last pays 10. Stopping pays 1, and ends it.

    The log goes on 40% of the time, so it mostly stops, and the best is 8.
    """
    generator, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        for place in "abc":
            goes_on = generator.random() < 0.4
            reward = (10 if place == "c" else -1) if goes_on else 1
            rows.append((episode, place, "go" if goes_on else "stop", reward))
            if not goes_on:
                break
    frame = pd.DataFrame(rows, columns=["who", "place", "move", "reward"])
    return atk.read_dataset(
        frame, observation="place", action="move", reward="reward", episode="who"
    )


@pytest.fixture(scope="session")
def trained():
    """A linear bandit, the whole log, and the rows that it has not trained on."""
    frame = shop(4000)
    frame.loc[::100, "age"] = np.nan
    train, held_out = (data := read(frame)).split(0.5)
    agent = atk.LinearBandit(train, seed=0)
    agent.fit(train, len(train), verbose=0)
    return agent, data, held_out
