"""Describes the public surface of whichever Tensorway is installed.

Run with a release's Python and a folder, it writes the lists that `test_surface.py` compares with.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path
from unittest import mock

from google.protobuf import descriptor_pb2

import tensorway
import tensorway.adapters
import tensorway.protos
from tensorway.cli.main import main

COMMANDS = (
    "coordinator",
    "agent",
    "submit",
    "plan",
    "probe",
    "release",
    "status",
    "trace",
    "doctor",
)
OTHER_PUBLIC_NAMES = (
    "tensorway.adapters.vllm.register",
    "tensorway.planner.verifier.verify",
    "tensorway.telemetry.connection_log.ConnectionFailure",
    "tensorway.telemetry.connection_log.JsonLinesSink",
    "tensorway.telemetry.connection_log.add_sink",
    "tensorway.telemetry.connection_log.log_sink",
    "tensorway.telemetry.sampling.sampler.Sample",
    "tensorway.RegisterSet.uniform",
)
# Every public member of these is documented. The other classes have internal members too.
DOCUMENTED_CLASSES = ("Client", "TensorSet", "Transfer", "Selection", "CopyResult")
CLUSTER_CLASSES = ("LocalCluster", "RayCluster", "TorchrunCluster")
# Users get these from other calls, so their constructors are internal.
NOT_CONSTRUCTED = {f"tensorway.{name}" for name in DOCUMENTED_CLASSES}


def public_names():
    names = [f"tensorway.{name}" for name in tensorway.__all__]
    names += [f"tensorway.adapters.{name}" for name in tensorway.adapters.__all__]
    for owner in DOCUMENTED_CLASSES + CLUSTER_CLASSES:
        names += [
            f"tensorway.{owner}.{member}"
            for member in dir(getattr(tensorway, owner))
            if not member.startswith("_") or member in ("__enter__", "__exit__", "__await__")
        ]
    return sorted([*names, *OTHER_PUBLIC_NAMES])


def parameters(name):
    """Each parameter's position and default, where it has them. Raises if the name is gone."""
    value = pkgutil.resolve_name(name)
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if not callable(value) or is_error or name in NOT_CONSTRUCTED or name.endswith("__"):
        return {}
    found = {}
    for position, each in enumerate(inspect.signature(value).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            found["*" if each.kind == each.VAR_POSITIONAL else "**"] = {"default": "nothing"}
            continue
        found[each.name] = {} if each.kind == each.KEYWORD_ONLY else {"position": position}
        if each.default is not each.empty:
            found[each.name]["default"] = repr(each.default)
    return found


def command_line_facts():
    """One line for each flag, for each positional argument, and for each default."""
    facts = []
    for command in COMMANDS:
        actions = [each for each in _parser_of(command)._actions if each.help != argparse.SUPPRESS]
        for action in actions:
            for flag in action.option_strings:
                facts.append(f"{command} {flag}" + ("" if action.nargs == 0 else " VALUE"))
                if action.default and action.default != argparse.SUPPRESS:
                    facts.append(f"{command} {flag} defaults to {action.default}")
            if not action.option_strings:
                facts.append(f"{command} ARGUMENT" + ("..." if action.nargs else ""))
    return sorted(facts)


def _parser_of(command):
    """The parser that would print the command's help."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main([command, "--help"])
    return print_help.call_args.args[0]


def proto_facts():
    """One line for each message, field, enum value and RPC."""
    facts = []
    for module in pkgutil.iter_modules(tensorway.protos.__path__, "tensorway.protos."):
        if module.name.endswith("_pb2"):
            serialized = importlib.import_module(module.name).DESCRIPTOR.serialized_pb
            file = descriptor_pb2.FileDescriptorProto.FromString(serialized)
            facts += _scope_facts(file.package, file.message_type, file.enum_type)
            facts += [
                f"rpc {file.package}.{service.name}.{rpc.name}"
                f"({'stream ' * rpc.client_streaming}{rpc.input_type})"
                f" returns ({'stream ' * rpc.server_streaming}{rpc.output_type})"
                for service in file.service
                for rpc in service.method
            ]
    return sorted(facts)


def _scope_facts(scope, messages, enums):
    for enum in enums:
        yield from (f"enum {scope}.{enum.name}.{each.name} = {each.number}" for each in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            kind = field.type_name or field.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            if field.HasField("oneof_index"):
                kind += f" in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"field {name}.{field.name} = {field.number}: {kind}"
        yield from _scope_facts(name, message.nested_type, message.enum_type)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    lines = (f"{json.dumps(name)}: {json.dumps(parameters(name))}" for name in public_names())
    (folder / "python.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "command_line.txt").write_text("\n".join(command_line_facts()) + "\n")
    (folder / "protos.txt").write_text("\n".join(proto_facts()) + "\n")
