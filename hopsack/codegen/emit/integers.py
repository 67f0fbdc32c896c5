"""The functions of `ir.maths` on integers and bools.

Constants are moved to the outside of sums and products, `(i + 3) * 8` becoming `i * 8 + 24`, so that
neighbouring accesses share one address register and differ in the instruction's immediate offset.
"""

from __future__ import annotations

from hopsack.codegen.emit.writer import Operand, Writer, integer

BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_ORDERS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}

_POWER = """define internal {t} @hopsack.pow.{t}({t} %base, {t} %exponent) alwaysinline {{
entry:
  br label %step
step:
  %product = phi {t} [1, %entry], [%result, %step]
  %square = phi {t} [%base, %entry], [%next_square, %step]
  %bits = phi {t} [%exponent, %entry], [%next_bits, %step]
  %odd = trunc {t} %bits to i1
  %factor = select i1 %odd, {t} %square, {t} 1
  %result = mul {t} %product, %factor
  %next_square = mul {t} %square, %square
  %next_bits = lshr {t} %bits, 1
  %more = icmp ne {t} %next_bits, 0
  br i1 %more, label %step, label %done
done:
  ret {t} %result
}}"""


def apply(w: Writer, function: str, args: list[Operand], *, signed: bool) -> Operand:
    a, b = args[0], args[-1]
    letter = "s" if signed else "u"
    match function:
        case "add":
            return add(w, a, b)
        case "subtract" if b.literal is not None:
            return add(w, a, integer(-b.literal, b.type))
        case "subtract":
            (a, first), (b, second) = split_constant(w, a), split_constant(w, b)
            return _plus(w, w.binary("sub", a, b), first - second)
        case "multiply":
            return multiply(w, a, b)
        case "fma":
            return add(w, multiply(w, a, args[1]), args[2])
        case "negative":
            return w.binary("sub", integer(0, a.type), a)
        case "abs":
            return w.intrinsic("abs", a, Operand("i1", "false")) if signed else a
        case "sign":
            capped = w.intrinsic(f"{letter}min", a, integer(1, a.type))
            return w.intrinsic("smax", capped, integer(-1, a.type)) if signed else capped
        case "maximum" | "minimum" if a.type == "i1":
            return w.binary("or" if function == "maximum" else "and", a, b)
        case "maximum" | "minimum":
            return w.intrinsic(letter + function[:3], a, b)
        case "bitwise_invert":
            return w.binary("xor", a, -1)
        case "bitwise_left_shift" if b.literal is not None and 0 <= b.literal < a.bits:
            return multiply(w, a, integer(1 << b.literal, a.type))
        case "bitwise_right_shift" if signed:
            return w.binary("ashr", a, w.intrinsic("umin", b, integer(a.bits - 1, a.type)))
        case "bitwise_left_shift" | "bitwise_right_shift":
            # Unmasked, LLVM leaves the comparison to PTX's own clamp, which sees only 32 bits of the count.
            count = w.binary("and", b, a.bits - 1) if a.bits == 64 else b
            shifted = w.binary("shl" if function == "bitwise_left_shift" else "lshr", a, count)
            return w.select(w.compare("ult", b, a.bits), shifted, 0)
        case "floor_divide" | "remainder":
            quotient, remainder = (_floor_divmod if signed else _unsigned_divmod)(w, a, b)
            return quotient if function == "floor_divide" else remainder
        case "unsigned_divide" | "unsigned_remainder":
            return w.binary("udiv" if function == "unsigned_divide" else "urem", a, _nonzero(w, b))
        case "pow":
            return _power(w, a, b, signed=signed)
        case "equal" | "not_equal":
            return w.compare("eq" if function == "equal" else "ne", a, b)
        case _ if function in _ORDERS:
            return w.compare(letter + _ORDERS[function], a, b)
        case _:
            return w.binary(BITWISE[function], a, b)


def split_constant(w: Writer, x: Operand) -> tuple[Operand, int]:
    """Splits `x` into an operand and a constant whose sum it is."""
    return w.sums.get(x, (x, 0)) if x.literal is None else (integer(0, x.type), x.literal)


def add(w: Writer, a: Operand, b: Operand) -> Operand:
    (a, first), (b, second) = split_constant(w, a), split_constant(w, b)
    return _plus(w, b if a.literal == 0 else a if b.literal == 0 else w.binary("add", a, b), first + second)


def multiply(w: Writer, a: Operand, b: Operand) -> Operand:
    if a.literal is not None:
        a, b = b, a
    if b.literal is None:
        return w.binary("mul", a, b)
    a, constant = split_constant(w, a)
    return _plus(w, a if a.literal == 0 or b.literal == 1 else w.binary("mul", a, b), constant * b.literal)


def _plus(w: Writer, x: Operand, constant: int) -> Operand:
    addend = integer(constant, x.type)
    if x.literal == 0:
        return addend
    if not addend.literal:
        return x
    result = w.binary("add", x, addend)
    w.sums[result] = x, addend.literal
    return result


def _nonzero(w: Writer, divisor: Operand) -> Operand:
    """`divisor`, or 1 if that is zero.

    To LLVM a division by zero makes the whole program undefined, not just its result.
    """
    return divisor if divisor.literal else w.intrinsic("umax", divisor, integer(1, divisor.type))


def _unsigned_divmod(w: Writer, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    defined, divisor = w.compare("ne", b, 0), _nonzero(w, b)
    return w.select(defined, w.binary("udiv", a, divisor), 0), w.binary("urem", a, divisor)


def _floor_divmod(w: Writer, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    if b.literal is not None and b.literal > 0 and b.literal.bit_count() == 1:
        return w.binary("ashr", a, b.literal.bit_length() - 1), w.binary("and", a, b.literal - 1)
    # Dividing by 0 or -1 may be undefined, and multiplying by either gives just what is wanted.
    awkward = w.compare("ult", w.binary("add", b, 1), 2)
    divisor = w.select(awkward, integer(1, b.type), b)
    quotient, remainder = w.binary("sdiv", a, divisor), w.binary("srem", a, divisor)
    signs_differ = w.compare("slt", w.binary("xor", remainder, b), 0)
    rounded_up = w.binary("and", w.compare("ne", remainder, 0), signs_differ)
    quotient = w.binary("sub", quotient, w.convert("zext", rounded_up, a.type))
    remainder = w.binary("add", remainder, w.select(rounded_up, b, 0))
    return w.select(awkward, w.binary("mul", a, b), quotient), remainder


def _power(w: Writer, base: Operand, exponent: Operand, *, signed: bool) -> Operand:
    if exponent.literal is not None and exponent.literal >= 0:
        result = integer(1, base.type)
        for bit in f"{exponent.literal:b}":
            result = multiply(w, multiply(w, result, result), base if bit == "1" else integer(1, base.type))
        return result
    w.add_global(_POWER.format(t=base.type))
    result = w.pure(base.type, f"call {base.type} @hopsack.pow.{base.type}({base}, {exponent})")
    if not signed:
        return result
    is_unit = w.compare("eq", w.intrinsic("abs", base, Operand("i1", "false")), 1)
    return w.select(w.binary("or", w.compare("sge", exponent, 0), is_unit), result, 0)
