"""Reads the PTX of one kernel. Every operand becomes a register: numbers, labels and addresses are registers too."""

import ctypes
import re
from typing import NamedTuple

# In the order of `Special` in machine.h.
SPECIAL = ["_", "%tid.x", "%laneid", *(f"%{name}.{dim}" for name in ("ctaid", "nctaid") for dim in "xyz")]
SHARED_START, PARAMETER_ROOM = 1024, 128
GARBAGE = 0x7FFF_7FFF_7FFF_7FFF  # a NaN in every type, and no address

_STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_VARIABLE = r"(?:\.align \d+\s+)?\.[busf](\d+)\s+(?:\.ptr\s+\.global\s+\.align \d+\s+)?([$\w]+)(?:\[(\d+)\])?"
_REGISTER = re.compile(r"%(?:p|rs|r|rd)\d+")


class Instruction(NamedTuple):
    text: str
    opcode: str
    guard: int
    is_negated: bool
    results: int
    operands: list[int]


class Statement(NamedTuple):
    text: str
    scopes: tuple[dict, ...]  # of labels, from the innermost


def aligned_buffer(size):
    room = ctypes.create_string_buffer(size + 64)
    return (ctypes.c_char * size).from_buffer(room, -ctypes.addressof(room) % 64)


def number(text):
    if text[:2] in ("0f", "0d"):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % 2**64


class Kernel:
    def __init__(self, ptx):
        ptx = re.sub(r"//.*|^\s*\.(?:loc|file)\s.*", "", ptx.partition(".section")[0], flags=re.MULTILINE)
        before, signature, limits, body = re.split(r"\.entry \w+\((.*?)\)(.*?)\{", ptx, flags=re.DOTALL)
        self.register_limit = int(found[1]) if (found := re.search(r"\.maxnreg (\d+)", limits)) else 0
        self.symbols, self.parameter_sizes, self.local_bytes = {"global_smem": SHARED_START}, [], 0
        for at, (bits, name, count) in enumerate(re.findall(rf"\.param\s+{_VARIABLE}", signature)):
            self.symbols[name] = at * PARAMETER_ROOM
            self.parameter_sizes.append(int(bits) // 8 * int(count or 1))
        self.tables = [self.table(*x) for x in re.findall(rf"\.global\s+{_VARIABLE} = \{{(.*?)\}}", before)]
        self.registers = {name: at for at, name in enumerate(SPECIAL)}
        self.first_values, self.declared = [GARBAGE] * len(SPECIAL), set()
        self.instructions = [self.instruction(x) for x in list(self.statements(body))]

    def table(self, bits, name, count, content):
        width = int(bits) // 8
        data = b"".join(number(x.strip()).to_bytes(8, "little")[:width] for x in content.split(","))
        buffer = aligned_buffer(width * int(count))
        buffer[: len(data)] = data
        self.symbols[name] = ctypes.addressof(buffer)
        return buffer

    def statements(self, body):
        """Takes note of labels and declarations, and yields the rest."""
        scopes, count, last_label = ({},), 0, None
        for brace, label, text in _STATEMENT.findall(body):
            if brace:
                scopes = ({}, *scopes) if brace == "{" else scopes[1:]
            elif label:
                scopes[0][last_label := label] = count
            elif text.startswith(".branchtargets"):
                scopes[0][last_label] = re.findall(r"\$\w+", text)
            elif text.startswith(".reg"):
                self.declared.update(re.findall(r"[%a-zA-Z_]\w*", text)[2:])
            elif local := re.match(rf"\.local\s+{_VARIABLE}", text):
                self.symbols[local[2]] = self.local_bytes
                self.local_bytes += int(local[1]) // 8 * int(local[3])
            elif not text.startswith(".pragma"):
                count += 1
                yield Statement(text, scopes)

    def instruction(self, statement):
        negation, guard, opcode, rest = _INSTRUCTION.match(statement.text).groups()
        first = re.match(r"\{.*?\}|[^,\[]*", rest, re.DOTALL)[0]
        has_results = not opcode.startswith(("br", "bar", "setmaxnreg")) and "_group" not in opcode
        results = len(re.findall(r"[^\s,{}|]+", first)) * has_results
        rest = re.sub(r"\[\s*([^\s,+\]]+)\s*(?=[,\]])", r"[\1+0", rest)  # so that each address has an offset
        try:
            operands = [x for word in re.findall(r"[^\s,{}\[\]|+]+", rest) for x in self.operands(word, statement)]
        except ValueError:
            opcode, results, operands = "unknown", 0, []
        return Instruction(statement.text, opcode, self.register(guard or "_"), bool(negation), results, operands)

    def operands(self, word, statement):
        if word in self.registers or word in self.declared or _REGISTER.fullmatch(word):
            return [self.register(word)]
        value = next((x[word] for x in (*statement.scopes, self.symbols) if word in x), None)
        if isinstance(value, list):
            return [x for label in value for x in self.operands(label, statement)]
        value = number(word) if value is None else value
        return [self.register(value, value)]

    def register(self, name, first_value=GARBAGE):
        if name not in self.registers:
            self.registers[name] = len(self.first_values)
            self.first_values.append(first_value)
        return self.registers[name]
