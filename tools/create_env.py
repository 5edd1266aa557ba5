"""Put the interpreter of .python-version, and pip, in .conda/. Needs only Python 3.10+ and pip."""

import asyncio
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


async def install_python(version: str, prefix: Path) -> None:
    import rattler

    specifications = [f"python {version}.*", "python-gil", "pip"]
    host = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specifications, virtual_packages=host)
    await rattler.install(records, prefix, show_progress=False)


def main() -> None:
    version = (ROOT / ".python-version").read_text().strip()
    print(f"Installing Python {version} in .conda/ ...", flush=True)
    bootstrap = str(ROOT / ".bootstrap")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", bootstrap]
    subprocess.run([*pip, "py-rattler"], check=True)
    sys.path.insert(0, bootstrap)
    asyncio.run(install_python(version, ROOT / ".conda"))


if __name__ == "__main__":
    main()
