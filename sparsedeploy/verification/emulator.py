"""Calling `void entry(const void *in, void *out)` on an emulated core."""

from collections.abc import Callable
from pathlib import Path
from threading import Timer
from types import ModuleType
from typing import Any

import unicorn
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from unicorn import arm_const, riscv_const

from sparsedeploy.backends.cores import find_core, resolve_core
from sparsedeploy.errors import CheckError
from sparsedeploy.verification.timing import CycleCounter
from sparsedeploy.verification.toolchains import FLASH, RAM

BUFFER_BYTES = 2**22
_FLASH_BYTES, _STACK_BYTES = 2**26, 2**20
_EXIT = FLASH + _FLASH_BYTES - 16
_STACK, _IN, _OUT = (RAM + region * 2**24 for region in (1, 2, 3))
_STACK_FILL = b"\xc5"
_IT_BITS = 0x0600FC00
# Unicorn's default reserves 1 GB per engine for translated code, and crashes if that fails.
_TRANSLATED_BYTES = 2**24
# For one call. A limit on instructions would make emulation three times slower, and Unicorn's own
# timeouts share one flag across threads.
TIMEOUT_SECONDS = 300

type AccessCallback = Callable[[int, int], None]


def _create_engine(core: str) -> tuple[unicorn.Uc, list[int]]:
    """Return an engine and its registers: two arguments, sp, the return address and pc."""
    model = find_core(core).emulated_as
    cpu: Any  # Unicorn's annotations lack some of its methods
    constants: ModuleType
    if hasattr(riscv_const, model):
        cpu, constants = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32), riscv_const
        names = [f"UC_RISCV_REG_{name}" for name in ("A0", "A1", "SP", "RA", "PC")]
    else:  # UC_MODE_MCLASS would override the model with a Cortex-M33
        cpu, constants = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB), arm_const
        names = [f"UC_ARM_REG_{name}" for name in ("R0", "R1", "SP", "LR", "PC")]
    cpu.ctl_set_cpu_model(getattr(constants, model))
    cpu.ctl_set_tcg_buffer_size(_TRANSLATED_BYTES)
    return cpu, [getattr(constants, name) for name in names]


class Emulator:
    """An emulated core with one image in flash. An access outside the mapped regions faults."""

    def __init__(self, image: Path, core: str) -> None:
        self._image, self._core = image, core
        self._cpu, (*self._registers, self._pc) = _create_engine(core)
        self._cpu.mem_map(FLASH, _FLASH_BYTES, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        self._cpu.mem_map(_IN, BUFFER_BYTES, unicorn.UC_PROT_READ)
        for start, size in ((RAM, 2**20), (_STACK, _STACK_BYTES), (_OUT, BUFFER_BYTES)):
            self._cpu.mem_map(start, size, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE)
        self._cpu.mem_write(_STACK, _STACK_FILL * _STACK_BYTES)
        self._clock: CycleCounter | None = None
        self._fault = ""
        self.flash = self.static_ram = 0
        with image.open("rb") as stream:
            elf = ELFFile(stream)
            self._entry = elf["e_entry"]
            for section in elf.iter_sections():
                if section["sh_flags"] & SH_FLAGS.SHF_ALLOC:
                    self._cpu.mem_write(section["sh_addr"], section.data())
                    self.flash += section["sh_size"] if section["sh_type"] != "SHT_NOBITS" else 0
                    self.static_ram += section["sh_size"] if section["sh_addr"] >= RAM else 0

    def trap_misalignment(self) -> None:
        """Fault on a misaligned load or store. Unicorn's Cortex-M0 does that without a hook."""

        def raise_fault(address: int, size: int) -> None:
            self._fault = f"misaligned access of {size} bytes at {address:#x}"
            self._cpu.emu_stop()

        if not find_core(self._core).emulated_as.endswith("_M0"):
            self.watch_misalignment(raise_fault)

    def watch_misalignment(self, callback: AccessCallback) -> None:
        """Call `callback(address, size)` for each misaligned load or store."""
        kinds = unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE
        self._add_memory_hook(kinds, callback, range(2**32), only_misaligned=True)

    def _add_memory_hook(
        self, kinds: int, callback: AccessCallback, addresses: range, only_misaligned: bool = False
    ) -> None:
        has_it_blocks = find_core(self._core).dialect == "dsp"

        def on_access(cpu: Any, _kind: int, address: int, size: int, *_: Any) -> None:
            if not only_misaligned or address & (size - 1) & 3:
                callback(address, size)
            # For a hook within an IT block, Unicorn stores the block's state and never clears it.
            if has_it_blocks and (state := cpu.reg_read(arm_const.UC_ARM_REG_EPSR)) & _IT_BITS:
                cpu.reg_write(arm_const.UC_ARM_REG_EPSR, state & ~_IT_BITS)

        self._cpu.hook_add(kinds, on_access, begin=addresses[0], end=addresses[-1])

    def count_cycles(self, chip: str | None = None) -> CycleCounter:
        """Attach a cycle counter that each call resets. Caches start empty, and then persist.

        It hooks basic blocks, because Unicorn's instruction hooks are unreliable in IT blocks.
        """
        resolve_core(self._core, chip)
        clock = self._clock = CycleCounter(self._image, self._core, chip)

        def on_block(_cpu: Any, address: int, size: int, _data: Any) -> None:
            clock.enter_block(address, size)

        self._cpu.hook_add(unicorn.UC_HOOK_BLOCK, on_block, begin=FLASH, end=_EXIT - 1)
        if chip:
            self._add_memory_hook(unicorn.UC_HOOK_MEM_READ, clock.read_flash, range(FLASH, _EXIT))
        return clock

    @property
    def stack(self) -> int:
        """The maximum stack depth of all calls so far, in bytes."""
        depth = len(self._cpu.mem_read(_STACK, _STACK_BYTES).lstrip(_STACK_FILL))
        return depth + -depth % 4

    def __call__(self, data: bytes, out_size: int = 0) -> bytes:
        self._cpu.mem_write(_IN, data)
        arguments = (_IN, _OUT, _STACK + _STACK_BYTES, _EXIT | self._entry & 1)
        for register, value in zip(self._registers, arguments, strict=True):
            self._cpu.reg_write(register, value)
        if self._clock:
            self._clock.reset_count()
        timer = Timer(TIMEOUT_SECONDS, self._cpu.emu_stop)
        timer.start()
        try:
            self._cpu.emu_start(self._entry, _EXIT)
        except unicorn.UcError as error:
            self._fault = self._fault or str(error)
        finally:
            timer.cancel()
            timer.join()  # Threads that overlap each reserve a stack and a heap of address space.
        if self._fault or self._cpu.reg_read(self._pc) != _EXIT:
            problem = self._fault or f"no return within the timeout of {TIMEOUT_SECONDS} seconds"
            title = find_core(self._core).title
            raise CheckError(f"the code failed on the emulated {title}: {problem}")
        return bytes(self._cpu.mem_read(_OUT, out_size)) if out_size else b""
