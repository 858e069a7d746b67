"""Giving each row of a batch a version: the one that its episode is on, or one drawn by shares."""

from collections.abc import Mapping

import numpy as np

from exporters.client.connection import NotServed
from exporters.client.routing import REPLICA_TRIES, Route
from exporters.runtime.acting import generator


def assign(
    shares: Mapping[Route, float], versions: np.ndarray, afresh: bool
) -> tuple[np.ndarray, dict[int, Route]]:
    """Returns `versions` with others in place of 0 and of any that has gone, and their routes."""
    loaded = {route: route.loaded(afresh) for route in shares}
    homes = {number: route for route, x in loaded.items() for number in x.versions}
    homes |= {x.current: route for route, x in loaded.items() if x.current}
    if missing := set(versions.tolist()) - homes.keys() - {0}:
        homes |= _search(list(shares), missing)
    if (is_new := ~np.isin(versions, list(homes))).any():
        # A label that has been removed gives its share to the others.
        weights = {route: shares[route] for route in shares if loaded[route].current}
        if not weights:
            names = " or ".join(repr(route.name) for route in shares)
            raise NotServed(f"The server has no version of {names} ready.")
        drawn = np.array([loaded[route].current for route in weights])
        if len(drawn) > 1:
            chances = np.array(list(weights.values())) / sum(weights.values())
            drawn = generator().choice(drawn, len(versions), p=chances)
        versions = np.where(is_new, drawn, versions)
    return versions, homes


def _search(routes: list[Route], missing: set[int]) -> dict[int, Route]:
    """What is known may be a moment old, or from a replica that is behind the others."""
    found: dict[int, Route] = {}
    for route in routes:
        for _ in range(REPLICA_TRIES):
            if found.keys() < missing:
                found |= dict.fromkeys(missing & route.loaded(afresh=True).versions, route)
    return found
