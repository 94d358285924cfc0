"""Packs the peers' published kernels into one small archive: `python -m benchmarks.pack_peers OUT`.

Their binaries use PyTorch's stable ABI, so they load without the rest of vLLM. The archive is
other people's work: do not redistribute it.
"""

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

WANTED = {
    "sgl-flash-mla==1.0.0": ["flash_mla/_C_legacy.abi3.so"],
    "vllm==0.35.0": [
        "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so",
        "vllm/vllm_flash_attn/flash_attn_interface.py",
        "vllm/v1/attention/ops/triton_decode_attention.py",
        "vllm/v1/attention/ops/triton_merge_attn_states.py",
    ],
}


def download(requirement: str, folder: str) -> Path:
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
    command += ["--only-binary=:all:", "--python-version=3.12"]
    command += ["--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"]
    subprocess.run([*command, requirement], check=True)
    return next(Path(folder).glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="the .tar.xz file to write")
    with tarfile.open(parser.parse_args().archive, "w:xz", preset=1) as archive:
        for requirement, members in WANTED.items():
            with (
                tempfile.TemporaryDirectory() as folder,
                zipfile.ZipFile(download(requirement, folder)) as wheel,
            ):
                for member in members:
                    info, data = tarfile.TarInfo(Path(member).name), wheel.read(member)
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))


if __name__ == "__main__":
    main()
