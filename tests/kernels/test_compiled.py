"""Checks the SASS that nvcc and NVRTC generate. No GPU is needed."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pytest

from flawline_kernels.contract import ADCONV_WIDTHS, HAM_WIDTHS
from flawline_kernels.errors import KernelError
from flawline_kernels.jit import compiler
from flawline_kernels.ops import adconv, decode, ham, preprocess
from flawline_kernels.ops.tilings import get_candidate_tilings

LAYER_KERNELS = [
    name for widths in ADCONV_WIDTHS for name in adconv.get_adconv_kernel_names(get_candidate_tilings(*widths)[0])
]
LAYER_KERNELS += [
    name for channels in HAM_WIDTHS for name in ham.get_ham_kernel_names(get_candidate_tilings(channels)[0])
]
PIPELINE_KERNELS = [
    f"flawline::preprocess_window<{element_type}, {channels}>"
    for element_type in ("__half", "float")
    for channels in (1, 3)
]
PIPELINE_KERNELS += ["flawline::select_candidates<__half>", "flawline::select_candidates<float>", "flawline::apply_nms"]
MODULES = {
    "layers": ([adconv.HEADER, ham.HEADER], LAYER_KERNELS),
    "pipeline": ([preprocess.HEADER, decode.HEADER], PIPELINE_KERNELS),
}
SMALL_KERNEL = ham.HEADER, ham.get_ham_kernel_names(get_candidate_tilings(64)[0])[0]


@dataclass
class KernelCode:
    symbol: str
    stack_bytes: int  # per thread; nonzero if registers spill
    instructions: Counter

    def count_instructions(self, pattern):
        return sum(count for name, count in self.instructions.items() if re.match(pattern, name))


@pytest.fixture(scope="module")
def cuobjdump():
    nvidia_spec = importlib.util.find_spec("nvidia")
    wheel_bin_directories = [
        str(directory)
        for site in (nvidia_spec and nvidia_spec.submodule_search_locations) or ()
        for directory in Path(site).glob("*/bin")
    ]
    search_path = os.pathsep.join([*wheel_bin_directories, os.environ["PATH"]])
    if not (shutil.which("cuobjdump", path=search_path) and shutil.which("nvdisasm", path=search_path)):
        pytest.skip("cuobjdump or nvdisasm is missing")

    def run_cuobjdump(*arguments):
        command, environment = ["cuobjdump", *arguments], {**os.environ, "PATH": search_path}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    return run_cuobjdump


@pytest.fixture
def nvrtc():
    return pytest.importorskip("cupy").cuda.nvrtc


def disassemble_kernels(cuobjdump, binary_path, architecture):
    listing = cuobjdump("-res-usage", "-sass", "-arch", f"sm_{architecture}", binary_path)
    stack_sizes = dict(re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", listing))
    sections = re.split(r"Function : (\w+)", listing)
    return [
        KernelCode(symbol, int(stack_sizes[symbol]), Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)", body)))
        for symbol, body in zip(sections[1::2], sections[2::2], strict=True)
    ]


def find_violations(code, architecture):
    """Return the failed checks. Loads under 16 bytes are allowed only for the planar image and the spatial gate."""
    checks = {"spills registers": not code.stack_bytes and not code.count_instructions("LDL|STL")}
    if re.search("adconv_|ham_", code.symbol):
        has_scalar_inputs = re.search(r"adconv_fusedILi[13]E|ham_gate", code.symbol)
        vector_load_count = code.count_instructions(r"LDG(STS)?\..*128")
        checks["has no 16-byte load"] = vector_load_count
        load_count = code.count_instructions(r"LDG(STS)?\.")
        checks["has loads under 16 bytes"] = has_scalar_inputs or load_count == vector_load_count
        checks["has stores under 16 bytes"] = (
            "ham_pool" in code.symbol or code.count_instructions("STG") == code.count_instructions(r"STG.*\.128") > 0
        )
        checks["accesses shared memory through generic addresses"] = not code.count_instructions(r"(LD|ST)(\.|$)")
    if "adconv_" in code.symbol:
        checks["uses no tensor cores"] = code.count_instructions("HMMA")
        checks["accumulates in FP16"] = code.count_instructions("HMMA") == code.count_instructions(r"HMMA.*\.F32")
        checks["loads fragments without LDSM"] = code.count_instructions("LDSM")
        checks["has no asynchronous copies (LDGSTS)"] = architecture < 80 or code.count_instructions("LDGSTS")
    return [f"{code.symbol} {violation}" for violation, passed in checks.items() if not passed]


@pytest.mark.parametrize("architecture", [75, 80, 86, 87, 89, 90, 100, 110, 120])
def test_nvcc_machine_code_has_no_violations(cmake_build, cuobjdump, architecture):
    if not re.search(rf"CMAKE_CUDA_ARCHITECTURES:.*\b{architecture}\b", (cmake_build / "CMakeCache.txt").read_text()):
        pytest.skip(f"the build is not for sm_{architecture}")
    kernels = disassemble_kernels(cuobjdump, cmake_build / "libflawline_kernels.a", architecture)
    assert len(kernels) == len(LAYER_KERNELS)
    assert not [violation for code in kernels for violation in find_violations(code, architecture)]


@pytest.mark.parametrize(
    ("module", "architecture"), [*product(["layers"], [75, 86, 90, 120]), *product(["pipeline"], [75, 120])]
)
def test_nvrtc_machine_code_has_no_violations(nvrtc, cuobjdump, tmp_path, module, architecture):
    if architecture not in nvrtc.getSupportedArchs():
        pytest.skip(f"NVRTC is older than sm_{architecture}")
    image, symbols = compiler.compile_module(*MODULES[module], architecture)
    (tmp_path / "all.cubin").write_bytes(image)
    kernels = disassemble_kernels(cuobjdump, tmp_path / "all.cubin", architecture)
    assert {code.symbol for code in kernels} == set(symbols)
    assert not [violation for code in kernels for violation in find_violations(code, architecture)]


def test_kernel_is_cached_and_recompiled_if_the_entry_is_corrupt(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path))
    original = compiler.compile_kernel(*SMALL_KERNEL, 86)
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    recompiled = compiler.compile_kernel(*SMALL_KERNEL, 86)  # NVRTC randomizes internal symbols, so the bytes differ
    assert (recompiled.symbol, len(recompiled.image)) == (original.symbol, len(original.image))
    monkeypatch.setattr(compiler, "compile_module", None)
    assert compiler.compile_kernel(*SMALL_KERNEL, 86) == recompiled


def test_architecture_newer_than_nvrtc_compiles_to_ptx(nvrtc):
    compiled = compiler.compile_kernel(*SMALL_KERNEL, 990)
    assert f".entry {compiled.symbol}".encode() in compiled.image


def test_architecture_older_than_turing_raises(nvrtc):
    with pytest.raises(KernelError, match=r"capability must be at least 7\.5, got 7\.0"):
        compiler.compile_kernel(*SMALL_KERNEL, 70)
