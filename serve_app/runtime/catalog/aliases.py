"""Split an alias's requests among its adapters, the same way on every replica."""

import hashlib
import math
from collections.abc import Mapping


def choose_side(alias: str, weights: Mapping[str, float], key: str) -> str:
    """Weighted rendezvous hashing: when one weight grows, keys move to that side and no other."""

    def score(name: str) -> float:
        digest = hashlib.sha256(repr((alias, name, key)).encode()).digest()
        uniform = (int.from_bytes(digest[:6]) + 0.5) / 2**48
        return weights[name] / -math.log(uniform)

    return max(weights, key=score)


def shares(weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}
