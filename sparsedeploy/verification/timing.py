"""Cycles of compiled code: a core's published instruction timings, and a chip's wait states."""

import re
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from sparsedeploy.backends.cores import CHIPS, CORES, Cache, Timing
from sparsedeploy.errors import CheckError
from sparsedeploy.verification.toolchains import get_program_name, run_command

_LISTING_LINE = re.compile(r"^ *([0-9a-f]+):\t([0-9a-f ]+)\t(\S+)\t?([^@;\n]*)", re.MULTILINE)
_REGISTER = re.compile(r"\b(?:r\d+|sb|sl|fp|ip|sp|lr|pc)\b")
_CONDITIONS = "eq|ne|cs|cc|mi|pl|vs|vc|hi|ls|ge|lt|gt|le"
# What may follow an operation in a mnemonic: the pattern of an IT block, or flags and a condition.
# "bls" is b with the condition ls, since bl sets no flags.
_SUFFIX = re.compile(rf"((?<=^it)[te]{{0,3}}|((?<!^bl)s)?({_CONDITIONS})?)(\.\w)?")
_LIST_TRANSFERS = ("push", "pop", "ldm", "stm")
_WITHOUT_RESULT = {"b", "bl", "blx", "bx", "cbnz", "cbz", "cmn", "cmp", "it", "nop", "teq", "tst"}
_WITH_64_BIT_RESULT = ("smull", "smlal", "umull", "umlal", "umaal")


@dataclass(frozen=True)
class Instruction:
    """A disassembled instruction. `operation` is its mnemonic without suffixes."""

    address: int
    size: int
    operation: str
    operands: str

    @property
    def is_single_load(self) -> bool:
        return self.operation.startswith("ldr") and self.operation != "ldrd"

    @property
    def address_registers(self) -> set[str]:
        """The registers that form its memory address; empty if it accesses no memory."""
        if self.operation in ("push", "pop"):
            return {"sp"}
        if self.operation.startswith(_LIST_TRANSFERS):
            return set(_REGISTER.findall(self.operands)[:1])
        return set(_REGISTER.findall(self.operands.partition("[")[2]))

    @property
    def result_registers(self) -> set[str]:
        """The registers that a data-processing instruction or a single load writes."""
        if self.operation in _WITHOUT_RESULT or (
            self.address_registers and not self.is_single_load
        ):
            return set()
        count = 2 if self.operation.startswith(_WITH_64_BIT_RESULT) else 1
        return set(_REGISTER.findall(self.operands)[:count])

    def count_cycles(self, timing: Timing, previous: Instruction | None) -> int:
        """`previous` is the instruction executed just before, or None after a taken branch."""
        if self.operation not in timing.cycles:
            raise CheckError(
                f"no timing is known for the instruction '{self.operation} {self.operands}' "
                f"at address {self.address:#x}"
            )
        cycles = timing.cycles[self.operation]
        if self.operation.startswith(_LIST_TRANSFERS):
            registers = _REGISTER.findall(self.operands.partition("{")[2])
            cycles += len(registers) + timing.pop_pc * ("pc" in registers)
        if not timing.pipelined or previous is None:
            return cycles
        is_dependent = bool(self.address_registers & previous.result_registers)
        if not previous.is_single_load:
            return cycles + is_dependent  # No forwarding path leads from the ALU to an address.
        # Consecutive loads overlap by one cycle. The manual does not guarantee the overlap for a
        # 32-bit instruction at an odd halfword, so it is not counted.
        is_unaligned = self.address % self.size != 0
        return cycles - (self.is_single_load and not is_dependent and not is_unaligned)


def _strip_suffixes(mnemonic: str, timing: Timing) -> str:
    """Return the longest known operation that valid suffixes follow, or else the mnemonic."""
    for length in range(len(mnemonic), 0, -1):
        if mnemonic[:length] in timing.cycles and _SUFFIX.fullmatch(mnemonic, length):
            return mnemonic[:length]
    return mnemonic


class CacheModel:
    """The contents of a fully associative LRU cache without prefetching."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._capacity = cache, cache.size // cache.line_size
        self._lines: OrderedDict[int, None] = OrderedDict()

    def count_wait_states(self, address: int, size: int) -> int:
        """Access `size` bytes at `address`, and return the wait states of the misses."""
        lines, width, misses = self._lines, self._cache.line_size, 0
        for line in range(address // width, -(-(address + size) // width)):
            if line in lines:
                lines.move_to_end(line)
                continue
            misses, lines[line] = misses + 1, None
            if len(lines) > self._capacity:
                lines.popitem(last=False)
        return misses * self._cache.wait_states


class CycleCounter:
    """Counts the cycles of the basic blocks, and the reads of flash, that an emulator reports."""

    def __init__(self, image: Path, core: str, chip: str | None = None) -> None:
        listing = run_command([get_program_name(core, "objdump"), "-dz", image], "disassembling")
        self._timing, self._code = CORES[core].timing, {}
        for digits, encoding, mnemonic, operands in _LISTING_LINE.findall(listing):
            address, size = int(digits, 16), len(encoding.replace(" ", "")) // 2
            operation = _strip_suffixes(mnemonic, self._timing)
            self._code[address] = Instruction(address, size, operation, operands)
        self._code_cache = self._data_cache = CacheModel(CHIPS[chip].code) if chip else None
        if chip and (data := CHIPS[chip].data):
            self._data_cache = CacheModel(data)
        self._blocks: dict[tuple[int, int, bool], int] = {}
        self.reset_count()

    def reset_count(self) -> None:
        self.cycles, self._next = 0, -1

    def enter_block(self, address: int, size: int) -> None:
        """Count a basic block. The branch into the first block accounts for the final return."""
        jumped = address != self._next
        block = address, size, jumped
        if block not in self._blocks:
            self._blocks[block] = self._count_block_cycles(*block)
        self.cycles += self._blocks[block]
        self._next = address + size
        if self._code_cache:
            self.cycles += self._code_cache.count_wait_states(address, size)

    def read_flash(self, address: int, size: int) -> None:
        if self._data_cache:
            self.cycles += self._data_cache.count_wait_states(address, size)

    def _count_block_cycles(self, address: int, size: int, jumped: bool) -> int:
        cycles, end = self._timing.taken_branch * jumped, address + size
        previous = None if jumped else self._code.get(address - 2) or self._code[address - 4]
        while address < end:
            instruction = self._code[address]
            cycles += instruction.count_cycles(self._timing, previous)
            address, previous = address + instruction.size, instruction
        return cycles
