"""Arm and Thumb, of every profile, and AArch64."""

from __future__ import annotations

import re

import capstone

from compiler_opt.binary.machines import machine
from compiler_opt.binary.machines.machine import (
    ADDRESS,
    ALIGNED_PC,
    PC,
    SP,
    SPARE,
    TARGET,
    Effect,
    Flow,
    Op,
    Operand,
    forget,
    number,
)

_REGISTERS = [*(f"r{n}" for n in range(9)), "sb", "sl", "fp", "ip", SP, "lr", PC]
_CONDITION = r"(eq|ne|hs|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)?(?:\..*)?"
_MNEMONIC = re.compile(
    r"(?:(b|blx?|bxj?|bl?xns|v?push|v?pop|[vf]?(?:ld|st)m(?:[id][ab])?x?|(?:ld|st)r(?:s?[bh]|d)?"
    r"|tb[bh]|adr|addw|subw|mov[wt]|bfc|cm[pn]|tst|teq|msr|vmrs|svc|nop)"
    rf"|(add|sub|rsb|mov|mvn|ls[lr]|and|bic|orr|eor)(s)?){_CONDITION}"
)
_OTHER_MNEMONIC = re.compile(rf"(.+?)()(s)?{_CONDITION}")
_MEMORY = re.compile(r"(.*?)(?:, )?\[(sp|[a-z]\w+)(?::\w+)?(?:, ([^\]]*))?\](!)?(?:, (.*))?")
_OPERATIONS = {"addw": "add", "subw": "sub", "orr": "or", "eor": "xor", "lsl": "shl", "lsr": "shr"}
_OPERATIONS |= {name: name for name in ("add", "sub", "and")}
_FLOWS = {
    **dict.fromkeys(("rfeia", "rfeib", "rfeda", "rfedb", "eret", "eretaa", "eretab"), Flow.EXIT),
    **dict.fromkeys(("bkpt", "svc", "hlt"), Flow.PAUSE),
    "udf": Flow.FAILED_CHECK,
    "trap": Flow.FAILED_CHECK,
    machine.UNDECODED: Flow.UNKNOWN,
}
_WRITES_TWO = re.compile(r"[us]m(ul|la|aa|ls)l.*|ld.*|vmov.*|swp.*|cas.*")


class _Family(machine.Machine):
    """What the two have in common: how they address memory."""

    def _access(self, name: str, memory: re.Match[str], width: int) -> list[Op]:
        """A load or a store of `width` bytes a register, or of none if it is not followed."""
        listed, base_name, inner, is_written_back, after = memory.groups()
        base, parts = self.register(base_name), (inner or "0").split(", ")
        offset = self.operand(parts[0]) if parts[1:] in ([], ["uxtw"], ["sxtw"]) else None
        base = ALIGNED_PC if base == PC and isinstance(offset, int) else base
        ops = [Op("offset", ADDRESS, base, offset)]
        if offset is None:  # A scaled index, which leaves the start of a table.
            ops = [*forget(ADDRESS), Op("offset", ADDRESS, base, ADDRESS)]
        if after:
            ops.append(Op("offset", SPARE, base, number(after)))
        registers = [self.register(each) for each in listed.split(", ")]
        for at, register in enumerate(registers if width else ()):
            is_load = name.startswith(("ld", "tb"))
            register = (TARGET if register == PC else register or "") if is_load else register
            ops.append(
                Op("load" if is_load else "store", register, ADDRESS, at * abs(width), width)
            )
        if not width:
            ops.append(Op("load", "", ADDRESS))
            if _WRITES_TWO.fullmatch(name) or re.match("st.?e?x", name):
                ops += forget(*registers[: 1 if name[:2] == "st" else None])
        if after or is_written_back:
            is_by_size = not after and not inner  # As a vector's load is.
            ops.append(Op("mov", base, SPARE if after else None if is_by_size else ADDRESS))
        return ops


class Arm(_Family):
    """The 32-bit processors. The mode "a" is Arm, and any other is Thumb."""

    link = "lr"
    preserved = frozenset(_REGISTERS[4:12])
    arguments = frozenset(_REGISTERS[:4])
    results = tuple(_REGISTERS[:4])  # As of a long division.
    pc_ahead = {"a": 8, "t": 4, "x": 4}

    def register(self, name: str) -> Operand:
        return name if name in _REGISTERS else None

    def _decoder(self, mode: str) -> capstone.Cs:
        thumb = capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS
        return machine.decoder(capstone.CS_ARCH_ARM, capstone.CS_MODE_ARM if mode == "a" else thumb)

    def _is_misread(self, code: bytes, at: int, mode: str) -> bool:
        """Armv8.1-M gave meanings to forms of `orrs`, and to a coprocessor's loads and stores."""
        if mode == "a" or code[at + 1] < 0xE8:
            return False
        if code[at + 1] & 0xEE == 0xEC:
            return code[at + 3] & 0xE == 0xE
        is_orrs = code[at + 1] == 0xEA and code[at] >> 4 == 5
        return is_orrs and (code[at + 3] >= 0x80 or code[at + 2] & 0xD == 0xD)

    def _decode_one(self, code: bytes, address: int, mode: str) -> tuple[int, str, str]:
        size = 4 if mode == "a" or code[1:2] >= b"\xe8" else 2
        first, second = (int.from_bytes(code[at : at + 2], "little") for at in (0, 2))
        if mode != "a" and size == 4 and (known := _armv8_1_m(first, second, address)):
            return 4, *known
        base = capstone.CS_MODE_ARM if mode == "a" else capstone.CS_MODE_THUMB
        for more in (0, capstone.CS_MODE_V8):  # The A and R profiles, and then Armv8.
            other = machine.decoder(capstone.CS_ARCH_ARM, base | more)
            for text in other.disasm_lite(code[:size], address, 1):
                return text[1:]
        if mode != "a" and first & 0xEC00 == 0xEC00 and first & 0xEE2F != 0xEC2D:
            return 4, *_helium(first, second)
        return size, machine.UNDECODED, ""

    def _effect(self, mnemonic: str, operands: str) -> Effect:
        match = _MNEMONIC.fullmatch(mnemonic) or _OTHER_MNEMONIC.fullmatch(mnemonic)
        assert match
        name = mnemonic if mnemonic in _FLOWS else match[1] or match[2]
        name = name if match.re is _MNEMONIC else mnemonic.partition(".")[0]
        effect = self._unconditional(name, operands, bool(match[3]))
        sets_flags = bool(match[3]) or name in ("cmp", "cmn", "tst", "teq", "msr", "vmrs")
        is_certain = effect.flow is Flow.BRANCH or mnemonic in _FLOWS
        return effect._replace(
            condition="" if is_certain else match[4] or "", sets_flags=sets_flags
        )

    def _unconditional(self, name: str, operands: str, sets_flags: bool) -> Effect:
        parts = operands.split(", ")
        if name in _FLOWS:
            return Effect(forget("r0") if name in ("svc", "bkpt") else (), _FLOWS[name])
        if name == "nop" or (name, operands) in (("mov", "r8, r8"), ("mov", "r0, r0")):
            return machine.PADDING
        if name in ("b", "bx", "bxj", "bxns", "bl", "blx", "blxns"):
            flow = Flow.CALL if name[:2] == "bl" else Flow.RETURN if parts == ["lr"] else Flow.JUMP
            return Effect((), flow, self.operand(operands))
        if name in ("cbz", "cbnz", "le", "wls"):
            return Effect(forget("lr") if name[0] != "c" else (), Flow.BRANCH, number(parts[-1]))
        if name.startswith("srs"):
            return Effect((Op("sub", SP, SP, 8),) if "!" in operands else ())
        if re.fullmatch(r"v?push|v?pop|[vf]?(ld|st)m([id][ab])?x?", name):
            return self._multiple(name, operands)
        if memory := _MEMORY.fullmatch(operands):
            kind = re.fullmatch(r"(?:ldr|str|tb)(s?[bh]|d)?", name)
            width = {"b": 1, "h": 2, "sb": -1, "sh": -2}.get(kind[1], 4) if kind else 0
            if name[:2] == "tb":
                table = (Op("offset", ADDRESS, self.register(memory[2]), SPARE),)
                entry = Op("load", TARGET, ADDRESS, 0, width), Op("shl", TARGET, TARGET, 1)
                ops = *forget(SPARE), *table, *entry, Op("offset", TARGET, TARGET, PC)
                return Effect(ops, Flow.JUMP, TARGET)
            flow = Flow.RETURN if memory[2] == SP else Flow.JUMP
            is_jump = parts[0] == PC and name == "ldr"
            return Effect(
                tuple(self._access(name, memory, width)), flow if is_jump else Flow.NEXT, TARGET
            )
        ops = self._arithmetic(name, parts)
        if parts[0] != PC or not ops:
            return Effect(ops)
        flow = Flow.EXIT if sets_flags else Flow.RETURN if parts[1:] == ["lr"] else Flow.JUMP
        return Effect(ops, flow, TARGET)

    def _multiple(self, name: str, operands: str) -> Effect:
        head, _, listed = operands.partition("{")
        names = listed.partition("}")[0].split(", ")
        base, is_load = head.rstrip("!, ") or SP, "ld" in name or "pop" in name
        size = sum(8 if each[0] == "d" else 4 for each in names) + 4 * name.endswith("x")
        order = "db" if "push" in name else (re.findall("m([id][ab])", name) or ["ia"])[0]
        start = {"ia": 0, "ib": 4, "db": -size, "da": 4 - size}[order]
        ops = [Op("mov", ADDRESS, base)]
        if not head or "!" in head:
            ops.append(Op("offset", base, base, size if order[0] == "i" else -size))
        for at, register in enumerate(map(self.register, names)):
            register = TARGET if register == PC and is_load else register
            if register:
                ops.append(Op("load" if is_load else "store", register, ADDRESS, start + 4 * at, 4))
        if operands.endswith("^"):  # The registers are those of another mode.
            return Effect(tuple(ops[: 1 + ("!" in head)]), Flow.EXIT if PC in names else Flow.NEXT)
        flow = Flow.RETURN if base in (SP, "fp") else Flow.JUMP
        return Effect(tuple(ops), flow if is_load and PC in names else Flow.NEXT, TARGET)

    def _arithmetic(self, name: str, parts: list[str]) -> tuple[Op, ...]:
        to = TARGET if parts[0] == PC else self.register(parts[0])
        values = [self.operand(part) for part in parts]
        if name == "cmp" and SP in parts[:2]:
            return (Op("probe", None, values[parts[0] == SP]),)
        if name == "msr":
            return (Op("mov", SP, values[1]),) if parts[0] == "msp" else ()
        if name in ("cmp", "cmn", "tst", "teq") or name.startswith(("it", "mcr", "vmsr")):
            return ()
        if name == "adr":
            return (Op("add", to, ALIGNED_PC, values[1]),)
        last, extra = values[-1], number(parts[-1])
        if len(parts) > 2 and isinstance(values[-2], int) and name != "bfc" and extra is not None:
            values[-2:] = [last := (values[-2] * (1 + 2**32) >> extra) % 2**32]  # Rotated.
        elif " " in parts[-1] or parts[-1] == "rrx":  # Shifted by an amount.
            shift = number(parts[-1].removeprefix("lsl "))
            plain = self._arithmetic(name, [*parts[:-2], SPARE])
            shifted = Op("shl", SPARE, values[-2], shift)
            return shifted, *(op._replace(second=SPARE) if op.name == "add" else op for op in plain)
        first = values[-2] if values[1:] else None
        if name in _OPERATIONS:
            first = ALIGNED_PC if first == PC and isinstance(last, int) else first
            return (Op(_OPERATIONS[name], to, first, last),)
        if name in ("mov", "movw", "mvn", "rsb"):
            special = {"mvn": Op("xor", to, last, -1), "rsb": Op("sub", to, last, first)}
            return (special.get(name, Op("mov", to, last)),)
        if name == "movt" and extra is not None:
            return Op("and", to, to, 0xFFFF), Op("or", to, to, extra << 16)
        if name == "bic":
            return Op("xor", SPARE, last, -1), Op("and", to, first, SPARE)
        if name == "bfc" and parts[1] == "#0" and extra:
            return (Op("and", to, to, -1 << extra),)
        if name.startswith(("mrc", "mrrc", "v(other)", "(other)")):
            return forget(*(value for value in values if value != PC))
        return forget(to, values[1] if values[1:] and _WRITES_TWO.fullmatch(name) else None)


def _helium(first: int, second: int) -> tuple[str, str]:
    """Any vector instruction that leaves the stack alone, with each register that it may write."""
    fields = (
        first,
        first & 7,
        second,
        second >> 12,
        second >> 12 & 14,
        second >> 12 | 1,
        first >> 3 | 1,
    )
    return "v(other)", ", ".join(sorted({_REGISTERS[field & 15] for field in fields} - {SP, PC}))


def _armv8_1_m(first: int, second: int, address: int) -> tuple[str, str] | None:
    """The instructions that Capstone lacks, by their two halves."""
    if first & 0xFFF0 == 0xEA50:  # A select, or a shift of one register or of a pair.
        pair = {first & 14, second >> 8 & 15} if second < 0x8000 else {second >> 8 & 15}
        pair |= {first & 15} if second >> 8 & 15 == 15 else set()
        return "(other)", ", ".join(_REGISTERS[n] for n in sorted(pair - {13, 15}))
    if first & 0xFF80 == 0xF000 and second & 0xD001 == 0xC001:  # A loop with low overhead.
        if second & 0x2000:
            return "(other)", "" if first & 15 == 15 else "lr"
        distance = (second & 0x7FE) << 1 | second >> 10 & 2
        is_end = first & 15 == 15
        return "le" if is_end else "wls", hex(address + 4 + (-distance if is_end else distance))
    if first & 0xEE00 == 0xEC00 and second & 0xE00 == 0xE00:  # A vector's load or store.
        is_narrow = (
            not second & 0x1000 and second & 0x180 != 0x180
        )  # It has only the low registers.
        if first & 0x2F != 0x2D or is_narrow:
            return _helium(first, second)
        offset = (second & 0x7F) << min(second >> 7 & 3, 2)
        moved = f"q0, [sp, #{offset if first & 0x80 else -offset}]!"
        return (machine.UNDECODED, "") if first & 0x1000 else ("v(other)", moved)
    if first == 0xE89F:  # It clears the registers in a list.
        return "(other)", ", ".join(_REGISTERS[n] for n in range(13) if second >> n & 1)
    return None


class AArch64(_Family):
    """The 64-bit processors."""

    link = "x30"
    preserved = frozenset(f"x{n}" for n in range(19, 30))
    arguments = frozenset(f"x{n}" for n in range(8))
    results = ("x0", "x1")
    pc_ahead = {"x": 0}

    def register(self, name: str) -> Operand:
        if re.fullmatch(r"[wx]\d+", name):
            return f"x{name[1:]}"
        return {"sp": SP, "wsp": SP, "fp": "x29", "lr": "x30"}.get(name)

    def _decoder(self, mode: str) -> capstone.Cs:
        return machine.decoder(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)

    def _effect(self, mnemonic: str, operands: str) -> Effect:
        parts = operands.split(", ")
        if mnemonic in _FLOWS or mnemonic == "nop":
            return Effect(flow=_FLOWS[mnemonic]) if mnemonic in _FLOWS else machine.PADDING
        if mnemonic == "brk":
            flow = Flow.PAUSE if operands == "#0xf000" else Flow.STOP
            return Effect(flow=Flow.FAILED_CHECK if operands.startswith("#0x55") else flow)
        if re.fullmatch(r"bc?\..*|[ct]bn?z", mnemonic):
            return Effect((), Flow.BRANCH, number(parts[-1]))
        if re.fullmatch(r"bl?(r(a[ab]z?)?)?", mnemonic):
            return Effect((), Flow.CALL if "l" in mnemonic else Flow.JUMP, self.operand(parts[0]))
        if mnemonic.startswith("ret"):
            return Effect((), Flow.RETURN, self.register(operands or "x30"))
        if memory := _MEMORY.fullmatch(operands):
            kind = re.fullmatch(r"(?:ld|st)(?:u?r|n?p)(s?[bh]|sw)?", mnemonic)
            whole = {"x": 8, "w": -4}.get(operands[0], 0)
            widths = {"b": 1, "h": 2, "sb": -1, "sh": -2, "sw": -4}
            return Effect(
                tuple(self._access(mnemonic, memory, widths.get(kind[1], whole) if kind else 0))
            )
        return Effect(self._arithmetic(mnemonic, parts))

    def _arithmetic(self, name: str, parts: list[str]) -> tuple[Op, ...]:
        values = [0 if part[1:] == "zr" else self.operand(part) for part in parts]
        to, (how, _, amount) = self.register(parts[0]), parts[-1].partition(" ")
        shift, name = number(amount) or 0, re.sub(r"^(add|sub|and)s$", r"\1", name)
        if name == "cmp" and to == SP:
            return (Op("probe", None, values[1]),)
        if re.fullmatch(r"c?cm[pn]|tst|(x?pac|aut).*", name) or not to:
            return ()
        if name in ("adr", "adrp"):
            return (Op("add" if name == "adr" else "mov", to, values[1]),)
        if name == "ldr":
            return (Op("load", to, values[1], 0, 8 if parts[0][0] == "x" else 4),)
        if name in ("mov", "movz") and not parts[2:]:
            is_short = parts[0][0] == "w" and isinstance(values[1], int)
            return (Op("and", to, values[1], 2**32 - 1) if is_short else Op("mov", to, values[1]),)
        if name == "movk" and isinstance(values[1], int):
            return Op("and", to, to, ~(0xFFFF << shift)), Op("or", to, to, values[1] << shift)
        if name in ("addvl", "addpl") and isinstance(values[2], int):  # At the longest vectors.
            return (Op("offset", to, values[1], values[2] * (256 if name == "addvl" else 32)),)
        if name in ("add", "sub", "and") and not parts[3:]:
            return (Op(name, to, values[1], values[2]),)
        if name in ("add", "sub") and (how == "lsl" or how[1:3] == "xt"):
            signed = (Op("signed", SPARE),) if how[0] == "s" else ()
            shifted = Op("shl", SPARE, values[2], shift)
            return shifted, *signed, Op(name, to, values[1], SPARE)
        return forget(to)
