"""Runs the CUDA source on the CPU, by replacing the driver that `flawline_kernels.jit.launcher` calls."""

from support.emulation.kernels.driver import EmulationError, Emulator, SanitizedEmulator

__all__ = ["EmulationError", "Emulator", "SanitizedEmulator"]
