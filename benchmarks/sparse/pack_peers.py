"""Packs DeepGEMM and vLLM's top-k kernels: `python -m benchmarks.sparse.pack_peers OUT`.

Both come from vLLM's wheel. The archive is other people's work: do not redistribute it.
"""

import argparse
import io
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

from benchmarks.pack_peers import download

KERNELS, DEEP_GEMM = "vllm/_C_stable_libtorch.abi3.so", "vllm/third_party/deep_gemm/"


def sections(elf: bytearray) -> dict[str, tuple[int, int]]:
    """Each section's offset and size, by name."""
    (table,) = struct.unpack_from("<Q", elf, 40)
    step, count, names = struct.unpack_from("<3H", elf, 58)
    rows = [struct.unpack_from("<I20xQQ", elf, table + i * step) for i in range(count)]
    starts = [rows[names][1] + name for name, _, _ in rows]
    return {elf[s : elf.index(0, s)].decode(): row[1:] for s, row in zip(starts, rows, strict=True)}


def thin(data: bytes) -> bytes:
    """Blanks debug data and every GPU image but Hopper's, so that they compress to nothing."""
    elf = bytearray(data)
    for name, (at, size) in sections(elf).items():
        if name.startswith(".debug"):
            elf[at : at + size] = bytes(size)
        end = at + size
        while name == ".nv_fatbin" and (at := elf.find(b"\x50\xed\x55\xba", at, end)) >= 0:
            header, length = struct.unpack_from("<HQ", elf, at + 6)
            at, stop = at + header, at + header + length
            while at < stop:
                header, length, arch = struct.unpack_from("<IQ12xI", elf, at + 4)
                if arch != 90:
                    elf[at + header : at + header + length] = bytes(length)
                at += header + length
    return bytes(elf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="the .tar.xz file to write")
    with (
        tarfile.open(parser.parse_args().archive, "w:xz", preset=1) as archive,
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(download("vllm==0.35.0", folder)) as wheel,
    ):
        for member in wheel.namelist():
            if member == KERNELS or (member.startswith(DEEP_GEMM) and member[-1] != "/"):
                data = thin(wheel.read(member)) if member.endswith(".so") else wheel.read(member)
                info = tarfile.TarInfo(member.removeprefix("vllm/").removeprefix("third_party/"))
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))


if __name__ == "__main__":
    main()
