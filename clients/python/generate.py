"""Writes src/retinue/v1 from the public protos. With --check, only fails if that would change anything."""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROTOS = HERE.parents[1] / "proto"
PACKAGE = Path("retinue/v1")
STUBS = HERE / "src" / PACKAGE


def generate(root: Path) -> Path:
    scripts = Path(sysconfig.get_path("scripts"))
    plugins = [f"--plugin={scripts / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")]
    outputs = [f"--{kind}_out={root}" for kind in ("python", "grpc_python")]
    outputs += [f"--{kind}_out=quiet:{root}" for kind in ("mypy", "mypy_grpc")]
    sources = sorted((PROTOS / PACKAGE).glob("*.proto"))
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", *plugins, *outputs, *sources], check=True)

    folder = root / PACKAGE
    for source in sources:
        if "\nservice " not in source.read_text(encoding="utf-8"):
            for empty in folder.glob(f"{source.stem}_pb2_grpc.*"):
                empty.unlink()
    (folder / "__init__.py").write_text('"""Generated from proto/retinue/v1 by generate.py. Do not edit."""\n')
    return folder


def contents(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.glob("*.py*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as root:
        fresh = generate(Path(root))
        if not check:
            shutil.rmtree(STUBS, ignore_errors=True)
            shutil.copytree(fresh, STUBS)
        elif stale := sorted({name for name, _ in contents(fresh).items() ^ contents(STUBS).items()}):
            sys.exit(f"Stale stubs: {', '.join(stale)}. Run `{sys.executable} {HERE / 'generate.py'}`.")


if __name__ == "__main__":
    main()
