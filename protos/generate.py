"""Regenerate the stubs beside the .proto files; with --check, fail if any is stale."""

import subprocess
import sys
import tempfile
from pathlib import Path


def generate(root: Path) -> dict[str, bytes]:
    """File name to contents, for every stub."""
    with tempfile.TemporaryDirectory() as out:
        for proto in sorted((root / "protos").glob("*.proto")):
            command = [sys.executable, "-m", "grpc_tools.protoc", "-I."]
            command += [f"--python_out={out}", f"--pyi_out={out}"]
            if "\nservice " in proto.read_text():
                command.append(f"--grpc_python_out={out}")
            command.append(f"tensorway/protos/{proto.name}")
            subprocess.run(command, cwd=root, check=True, timeout=120)
        return {stub.name: stub.read_bytes() for stub in Path(out).rglob("*_pb2*")}


def main() -> None:
    folder = Path(__file__).resolve().parent
    fresh = generate(folder.parent)
    present = {stub.name: stub.read_bytes() for stub in folder.glob("*_pb2*")}
    stale = sorted(name for name in fresh | present if fresh.get(name) != present.get(name))
    if stale and "--check" in sys.argv:
        sys.exit(f"stale stubs, run `make stubs`: {', '.join(stale)}")
    for name in stale:
        if name in fresh:
            (folder / name).write_bytes(fresh[name])
        else:
            (folder / name).unlink()


if __name__ == "__main__":
    main()
