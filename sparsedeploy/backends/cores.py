"""One record for each core and each chip. `--help` imports this module, so it loads no NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from sparsedeploy.errors import format_suggestion, require

# The instruction set families that have tuned kernels, and portable C for all others.
Dialect = Literal["dsp", "thumb1", "riscv", "portable"]
PORTABLE = "portable"


@dataclass(frozen=True)
class Toolchain:
    """A GCC cross compiler: the prefix of its program names, and its Debian package."""

    prefix: str
    package: str


@dataclass(frozen=True)
class Timing:
    """Cycles at zero wait states. `cycles` has an entry for each mnemonic whose timing is known.

    A transfer of a register list adds one cycle for each register. `pipelined` enables the rules
    for loads and stores in section 3.3.2 of the Cortex-M4 Technical Reference Manual.
    """

    cycles: Mapping[str, int]
    taken_branch: int = 0
    pop_pc: int = 0
    pipelined: bool = False


@dataclass(frozen=True)
class Core:
    """A processor core. `emulated_as` names Unicorn's CPU model."""

    title: str
    dialect: Dialect
    toolchain: Toolchain
    flags: tuple[str, ...]
    emulated_as: str
    timing: Timing


@dataclass(frozen=True)
class Cache:
    """A flash cache: its size and line size in bytes, and the wait states of a miss."""

    size: int
    line_size: int
    wait_states: int


@dataclass(frozen=True)
class Chip:
    """A microcontroller at its maximum clock. If `data` is None, `code` is a unified cache."""

    title: str
    core: str
    code: Cache
    data: Cache | None = None


def _describe_cortex(name: str, dialect: Dialect, emulated_as: str, timing: Timing) -> Core:
    flags = (f"-mcpu=cortex-{name.lower().replace('+', 'plus')}", "-mthumb", "-mfloat-abi=soft")
    toolchain = Toolchain("arm-none-eabi-", "gcc-arm-none-eabi")
    model = f"UC_CPU_ARM_CORTEX_{emulated_as}"
    return Core(f"Cortex-{name}", dialect, toolchain, flags, model, timing)


def _assign_cycles(mnemonics: str, cycles: int) -> dict[str, int]:
    return dict.fromkeys(mnemonics.split(), cycles)


# Mnemonics as objdump prints them, without the suffixes for flags, condition and width.
_THUMB = """adc add adr and asr b bic blx bx cbnz cbz cmn cmp eor ldmia lsl lsr mov movt movw mul
    mvn neg nop orr pop push rev rev16 revsh ror rsb sbc stmia sub sxtb sxth tst uxtb uxth"""
_THUMB2_DSP = """addw bfc bfi bl clz it ldmdb mla mls orn pkhbt pkhtb qadd qadd16 qsub qsub16 rbit
    rrx sadd16 sbfx sel shadd16 shsub16 smlabb smlabt smlad smladx smlal smlalbb smlalbt smlald
    smlaltb smlaltt smlatb smlatt smlawb smlawt smlsd smmla smmul smuad smulbb smulbt smull smultb
    smultt smulwb smulwt smusd ssat ssat16 ssub16 stmdb subw sxtab sxtab16 sxtah sxtb16 teq uadd16
    ubfx umaal umlal umull uqadd16 uqsub16 usat usat16 usub16 uxtab uxtab16 uxtah uxtb16"""
_LOADS, _STORES = "ldr ldrb ldrh ldrsb ldrsh", "str strb strh"
_RV32IMC = """add addi and andi auipc beq beqz bge bgeu bgez bgtz blez blt bltu bltz bne bnez div
    divu j jal jalr jr lb lbu lh lhu li lui lw mul mulh mulhsu mulhu mv neg nop not or ori rem remu
    ret sb seqz sgtz sh sll slli slt slti sltiu sltu sltz snez sra srai srl srli sub sw xor xori
    zext"""

# From Arm's Technical Reference Manuals, with the single-cycle multiplier.
_M0PLUS = Timing(
    _assign_cycles(_THUMB, 1) | _assign_cycles(f"{_LOADS} {_STORES} bl", 2),
    taken_branch=1,
    pop_pc=1,
)
_M4 = Timing(
    _assign_cycles(f"{_THUMB} {_THUMB2_DSP} {_STORES}", 1)
    | _assign_cycles(f"{_LOADS} tbb tbh", 2)
    | {"ldrd": 3, "strd": 3, "sdiv": 7, "udiv": 7},
    taken_branch=2,
    pipelined=True,
)
# Cortex-M23 has the two-stage pipeline of Cortex-M0+, and a divider of at least 17 cycles.
_M23 = replace(_M0PLUS, cycles={**_M0PLUS.cycles, "sdiv": 17, "udiv": 17})

CORES = {
    "m0plus": _describe_cortex("M0+", "thumb1", "M0", _M0PLUS),
    # Unicorn has no Cortex-M23. A Cortex-M33 runs all of its instructions.
    "m23": _describe_cortex("M23", "thumb1", "M33", _M23),
    "m4": _describe_cortex("M4", "dsp", "M4", _M4),
    # Assumed to have the timings of Cortex-M4.
    "m33": _describe_cortex("M33", "dsp", "M33", _M4),
    # An instruction set, not a core, so each instruction counts as one cycle.
    "rv32imc": Core(
        "RV32IMC",
        "riscv",
        Toolchain("riscv64-unknown-elf-", "gcc-riscv64-unknown-elf"),
        ("-march=rv32imc", "-mabi=ilp32"),
        "UC_CPU_RISCV32_ANY",
        Timing(_assign_cycles(_RV32IMC, 1)),
    ),
}
# One core per dialect, which are verified and profiled by default.
DEFAULT_CORES = ("m0plus", "m4", "rv32imc")

CHIPS = {
    "stm32l4": Chip("STM32L4 at 80 MHz", "m4", Cache(1024, 8, 4), Cache(256, 8, 4)),
    "nrf52": Chip("nRF52832 or nRF52840 at 64 MHz", "m4", Cache(2048, 16, 3), Cache(0, 8, 2)),
    "nrf52810": Chip("nRF52810 at 64 MHz", "m4", Cache(0, 8, 2), Cache(0, 8, 2)),
    "samd21": Chip("SAM D21 at 48 MHz", "m0plus", Cache(64, 8, 1)),
    # A line takes 28 clocks of the serial flash, which runs at half the core's clock.
    "rp2040": Chip("RP2040 at 125 MHz", "m0plus", Cache(16384, 8, 56)),
}


def find_core(name: str) -> Core:
    hint = f"the cores are {', '.join(CORES)}{format_suggestion(name, CORES)}"
    require(name in CORES, f"unknown core {name!r}; {hint}")
    return CORES[name]


def resolve_core(core: str | None, chip: str | None) -> str | None:
    """Return the core that `core` and `chip` specify, and check that they agree."""
    if core is not None:
        find_core(core)
    if chip is None:
        return core
    hint = f"the chips are {', '.join(CHIPS)}{format_suggestion(chip, CHIPS)}"
    require(chip in CHIPS, f"unknown chip {chip!r}; {hint}")
    chip_core = CHIPS[chip].core
    require(core in (None, chip_core), f"the chip {chip} has the core {chip_core}, not {core}")
    return chip_core


def select_dialects(core: str | None, chip: str | None) -> tuple[Dialect, ...]:
    """Return the dialects that an export contains. `core` may also be "portable"."""
    if core == PORTABLE:
        resolve_core(None, chip)
        return ("portable",)
    resolved = resolve_core(core, chip)
    if resolved is None:
        return ("dsp", "thumb1", "riscv", "portable")
    return (CORES[resolved].dialect,) if core else (CORES[resolved].dialect, "portable")


def select_cores(core: str | None, chip: str | None) -> tuple[str, ...]:
    """Return the cores on which to verify and profile an export with these options."""
    resolved = resolve_core(None if core == PORTABLE else core, chip)
    return (resolved,) if resolved else DEFAULT_CORES


def is_compatible(exported_for: str | None, core: str | None) -> bool:
    """Whether an export for the core `exported_for` compiles for `core`, or if None, the host."""
    if exported_for is None or exported_for == PORTABLE:
        return True
    return core is not None and find_core(core).dialect == find_core(exported_for).dialect
