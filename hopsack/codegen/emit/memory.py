"""Statements that move data: loads, stores, shuffles, matrix moves and asynchronous copies.

Each access is one inline instruction, predicated by its mask, so a guarded tile needs no branch.
Loads are never `.nc`: an output may be an input too, and a launch may depend on the one before.
"""

from __future__ import annotations

from collections.abc import Sequence

from hopsack.codegen.emit import ranks
from hopsack.codegen.emit.addresses import addresses, mbarrier_address
from hopsack.codegen.emit.elements import WORD_BYTES, Element, chunks, from_words, to_words
from hopsack.codegen.emit.expressions import Evaluator
from hopsack.codegen.emit.writer import Operand, Writer, placeholders
from hopsack.ir.instructions import Eviction
from hopsack.ir.kernel import statements as st
from hopsack.ir.kernel.values import Value
from hopsack.ir.target import VECTOR_BYTES, WARP


def load(e: Evaluator, s: st.Load) -> None:
    w, dtype = e.writer, s.buffer.dtype
    shape, words = _shape(s.vector * dtype.itemsize)
    elements: list[Element] = []
    places = addresses(e, s.buffer, s.offset, s.rank)
    for address, mask in zip(places, _masks(e, s.mask, len(places)), strict=True):
        text = f"ld.{address.space}.{shape} {_vector(0, words)}, {address.at(words)};"
        loaded = w.masked_ptx(text, address.base, mask=mask, results=["i32"] * words)
        elements += from_words(w, loaded, dtype, s.vector)
    e.registers[s.result] = elements


def store(e: Evaluator, s: st.Store) -> None:
    w, dtype = e.writer, s.buffer.dtype
    shape, words = _shape(s.vector * dtype.itemsize)
    elements = e.elements(s.value)
    places = addresses(e, s.buffer, s.offset, s.rank, multimem=s.multimem)
    groups = chunks(elements * (len(places) * s.vector // len(elements)), s.vector)
    for address, mask, group in zip(places, _masks(e, s.mask, len(places)), groups, strict=True):
        opcode = ranks.store_opcode(words) if s.multimem else f"st.{address.space}.{shape}"
        text = f"{opcode} {address.at(0)}, {_vector(1, words)};"
        _predicated(w, mask, text, [address.base, *to_words(w, group, dtype)])


def shuffle(e: Evaluator, s: st.Shuffle) -> None:
    w, lane = e.writer, e.scalar(s.lane)
    text = f"shfl.sync.{s.mode}.b32 $0, $1, $2, {WARP - 1}, -1;"
    words = to_words(w, e.elements(s.value), s.value.dtype)
    moved = [w.ptx(text, word, lane, results=["i32"])[0] for word in words]
    e.registers[s.result] = from_words(w, moved, s.result.dtype, s.result.width)


def stmatrix(e: Evaluator, s: st.Stmatrix) -> None:
    [address] = addresses(e, s.buffer, s.offset)
    words = to_words(e.writer, e.elements(s.value), s.value.dtype)
    text = f"stmatrix.{_matrices(len(words), s.transpose)} {address.at(0)}, {placeholders(1, len(words))};"
    e.writer.ptx(text, address.base, *words)


def ldmatrix(e: Evaluator, s: st.Ldmatrix) -> None:
    [address] = addresses(e, s.buffer, s.offset)
    count = s.result.width * s.result.dtype.itemsize // WORD_BYTES
    text = f"ldmatrix.{_matrices(count, s.transpose)} {placeholders(0, count)}, {address.at(count)};"
    words = e.writer.ptx(text, address.base, results=["i32"] * count)
    e.registers[s.result] = from_words(e.writer, words, s.result.dtype, s.result.width)


def cp_async(e: Evaluator, s: st.CpAsync) -> None:
    itemsize, count = s.buffer.dtype.itemsize, s.offset.width
    size = s.vector * itemsize
    cache = "cg" if size == VECTOR_BYTES else "ca"  # only the widest copy may bypass L1
    targets, sources = addresses(e, s.buffer, s.offset), addresses(e, s.source, s.source_offset)
    read = [] if s.valid is None else e.scalars(s.valid * itemsize, count)
    for i, (target, source, mask) in enumerate(zip(targets, sources, _masks(e, s.mask, count), strict=True)):
        text = (
            f"cp.async.{cache}.shared.global {target.at(0)}, {source.at(1)}, {size}{', $2' if read else ''};"
        )
        _predicated(e.writer, mask, text, [target.base, source.base, *read[i : i + 1]])


def tma_load(e: Evaluator, s: st.TmaLoad) -> None:
    [target], barrier = addresses(e, s.buffer, s.offset), mbarrier_address(e, s.barrier)
    rank = len(s.coordinates)
    options = _cache_hint(e.writer, s.eviction)
    if s.multicast is not None:
        options = {".multicast::cluster": e.writer.convert("trunc", e.scalar(s.multicast), "i16"), **options}
    text = (
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes{''.join(options)} "
        f"{target.at(0)}, [$2, {placeholders(3, rank)}], {barrier.at(1)}{_trailing(3 + rank, len(options))};"
    )
    tensor = e.arguments[s.tensor_map], *map(e.scalar, s.coordinates)
    e.writer.ptx(text, target.base, barrier.base, *tensor, *options.values())


def tma_store(e: Evaluator, s: st.TmaStore) -> None:
    [source], rank = addresses(e, s.buffer, s.offset), len(s.coordinates)
    options = _cache_hint(e.writer, s.eviction)
    text = (
        f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group{''.join(options)} "
        f"[$1, {placeholders(2, rank)}], {source.at(0)}{_trailing(2 + rank, len(options))};"
    )
    tensor = e.arguments[s.tensor_map], *map(e.scalar, s.coordinates)
    e.writer.ptx(text, source.base, *tensor, *options.values())


def _shape(size: int) -> tuple[str, int]:
    """The type of an access of `size` bytes, and how many words it takes."""
    if size <= WORD_BYTES:
        return f"b{8 * size}", 1
    return f"v{size // WORD_BYTES}.b32", size // WORD_BYTES


def _vector(start: int, words: int) -> str:
    return f"${start}" if words == 1 else placeholders(start, words)


def _trailing(start: int, count: int) -> str:
    return "".join(f", ${start + i}" for i in range(count))


def _matrices(count: int, transpose: bool) -> str:
    return f"sync.aligned.m8n8.x{count}{'.trans' if transpose else ''}.shared.b16"


def _masks(e: Evaluator, mask: Value | None, count: int) -> Sequence[Operand | None]:
    if mask is None:
        return [None] * count
    return [None if each.text == "true" else each for each in e.scalars(mask, count)]


def _predicated(w: Writer, mask: Operand | None, text: str, args: list[Operand]) -> None:
    if mask is None:
        w.ptx(text, *args)
    else:
        w.ptx(f"@${len(args)} {text}", *args, mask)


def _cache_hint(w: Writer, eviction: Eviction) -> dict[str, Operand]:
    """The qualifier and operand that ask L2 for this policy."""
    if eviction == "normal":
        return {}
    return {
        ".L2::cache_hint": w.pure_ptx("i64", f"createpolicy.fractional.L2::evict_{eviction}.b64 $0, 1.0;")
    }
