"""Draws the operations of the weights strand from a seed. Timing never changes them."""

import random
from dataclasses import asdict, replace
from typing import Any

from rigs.model.contents import NAMES, Spec
from rigs.model.oracle import ORIGIN
from rigs.model.strand import Operation

REPLICAS = ("r0", "r1", "r2", "r3")
# How often each verb is drawn.
SHARES = {
    "pull": 36,
    "write": 18,
    "copy": 12,
    "read": 8,
    "suspend": 7,
    "close": 5,
    "attach": 4,
    "cancel": 4,
    "restart": 0.3,
}
# Each sequence uses about half of these, because with all at once few sets could serve each other.
FEATURES = ("aliases", "dims", "dtypes", "subsets", "after", "snapshots", "hurry")


def draw(rng: random.Random, length: int) -> list[Operation]:
    features = {feature for feature in FEATURES if rng.random() < 0.55}
    operations = [Operation("resize", {"size": 192})] if rng.random() < 0.2 else []
    operations += [_attach(rng, features, name) for name in (ORIGIN, *REPLICAS)]
    # What is closed, suspended or left open is put right a few steps later.
    later: dict[int, list[Operation]] = {}
    for step in range(length):
        verb = rng.choices(list(SHARES), list(SHARES.values()))[0] if step else "write"
        arguments = _arguments(rng, features, verb)
        operations.append(Operation(verb, arguments, "hurry" in features and rng.random() < 0.6))
        if undo := _undo(rng, features, verb, arguments):
            later.setdefault(step + rng.randint(1, 5), []).append(undo)
        operations += later.pop(step, [])
    operations += [each for step in sorted(later) for each in later[step]]
    # A trainer that has attached again may get its weights back from a replica.
    for index, operation in reversed(list(enumerate(operations))):
        is_restart = index > 1 and (operation.verb, operation.arguments.get("name")) == (
            "attach",
            ORIGIN,
        )
        if is_restart and rng.random() < 0.5:
            pull = Operation("pull", {"source": ORIGIN, "into": list(REPLICAS)})
            operations[index + 1 : index + 1] = [Operation("restore"), pull]
    return _with_prefetches(rng, operations) if rng.random() < 0.55 else operations


def _with_prefetches(rng: random.Random, operations: list[Operation]) -> list[Operation]:
    """Puts a prefetch a few steps before some pulls, most of which then ask for its version."""
    result: list[Operation] = []
    for operation in operations:
        if operation.verb == "pull" and rng.random() < 0.5:
            arguments = {key: each for key, each in operation.arguments.items() if key != "after"}
            at = max(len(result) - rng.randint(0, 4), 0)
            result.insert(at, Operation("prefetch", arguments, operation.hurried))
            if rng.random() < 0.75:
                operation = replace(operation, arguments=operation.arguments | {"prefetched": True})
        result.append(operation)
    return result


def _arguments(rng: random.Random, features: set[str], verb: str) -> dict[str, Any]:
    name = ORIGIN if rng.random() < 0.5 else rng.choice(REPLICAS)
    match verb:
        case "attach":
            return _attach(rng, features, name).arguments
        case "write":
            flags = _flags(rng, conflicting=0.3, raises=0.1, leave_open=0.25)
            return {"seed": rng.randrange(1000), **flags}
        case "pull" | "copy":
            return _transfer(rng, features, verb)
        case "read":
            return {"name": name, **_flags(rng, leave_open=0.6)}
        case "cancel":
            return {"name": rng.choice(REPLICAS)}
        case "restart":
            return {"node": rng.choice([None, "c"])}
    return {"name": name}


def _transfer(rng: random.Random, features: set[str], verb: str) -> dict[str, Any]:
    source, replicas = ORIGIN, REPLICAS
    if rng.random() < 0.2:
        index = rng.randrange(len(REPLICAS) - 1)
        source, replicas = REPLICAS[index], REPLICAS[index + 1 :]
    count = min(rng.choice([1, 1, 2, 3] if verb == "pull" else [1, 2, 3, 4]), len(replicas))
    arguments = {"source": source, "into": sorted(rng.sample(replicas, count))}
    if which := rng.choice([None, None, None, "version", "min_version"]):
        arguments[which] = rng.choice([-1, 0, 0, 1, 1])  # counted from the trainer's last write
    if "subsets" in features and rng.random() < 0.35:
        arguments["tensors"] = sorted(rng.sample(NAMES, rng.randint(1, 3)))
    if verb == "pull" and "after" in features and rng.random() < 0.35:
        arguments["after"] = rng.choice(["changes", "changes", "changes", "raises", "waits"])
    return arguments | _flags(rng, verify=0.15)


def _undo(
    rng: random.Random, features: set[str], verb: str, arguments: dict[str, Any]
) -> Operation | None:
    if verb == "close":
        return _attach(rng, features, arguments["name"])
    if verb == "suspend":
        return Operation("resume", {"name": arguments["name"], "keep": rng.random() < 0.7})
    if arguments.get("leave_open"):
        return Operation("leave", {"name": arguments.get("name", ORIGIN)})
    if arguments.get("after") == "waits":
        return Operation("leave", {"name": arguments["into"][0]})
    return None


def _attach(rng: random.Random, features: set[str], name: str) -> Operation:
    usual, spec = asdict(Spec()), asdict(_spec(rng, features, name == ORIGIN))
    return Operation("attach", {"name": name} | {k: v for k, v in spec.items() if v != usual[k]})


def _spec(rng: random.Random, features: set[str], is_origin: bool) -> Spec:
    def maybe(feature: str, chance: float, *choices: Any, otherwise: Any = None) -> Any:
        return rng.choice(choices) if feature in features and rng.random() < chance else otherwise

    rare = 0.2 if is_origin else 0.4
    nodes = "".join(rng.choices("abc", k=rng.choice([1, 1, 2, 3])))
    tied = maybe("aliases", rare, True, otherwise=False)
    overlapped = maybe("aliases", rare / 2, True, otherwise=False)
    snapshots = maybe("snapshots", is_origin, 1, 2, 2, 3, otherwise=0)
    return Spec(
        nodes=nodes,
        # Tensors that overlap in rows still do so on each rank only if the ranks split the columns.
        split=rng.choice([None, 1, 1] if overlapped else [None, 0, 0, 1]) if nodes[1:] else None,
        staged=rng.random() < 0.3,
        lacks=None if tied else maybe("subsets", rare * 0.75, "head", "router"),
        dtype=maybe("dtypes", rare, "float16", "bfloat16", otherwise="float32"),
        router_dtype=maybe("dtypes", rare / 2, "float16", "bfloat16", otherwise="float32"),
        dims=maybe("dims", 0.65, ("row", "column"), ("column", "row")),
        tied=tied,
        overlapped=overlapped,
        snapshots=snapshots,
        snapshot_dtype=maybe("dtypes", 0.4, "bfloat16") if snapshots else None,
    )


def _flags(rng: random.Random, **chances: float) -> dict[str, bool]:
    return {flag: True for flag, chance in chances.items() if rng.random() < chance}
