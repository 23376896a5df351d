"""Exact products of 8-bit vectors, in the widest instructions that the processor has for them.

Those instructions multiply unsigned bytes by signed ones, so queries are stored with an offset.
"""

from typing import NamedTuple

from llvmlite import binding, ir
from numba import config, types
from numba.extending import intrinsic

from torchdensity._engine.numba.lanes import Lanes
from torchdensity._runtime.compiling import Jit, cgutils


class Instructions(NamedTuple):
    kind: str  # "vnni", "pairs" or "portable"
    words: int  # 32-bit lanes in a register
    vectors: int  # registers of queries in a tile
    rows: int  # points in a tile
    levels: int  # the largest code of a query


def _instructions() -> Instructions:
    features = config.CPU_FEATURES
    features = binding.get_host_cpu_features().flatten() if features is None else features
    # Without VNNI, pairs of products are added in 16 bits, where 7-bit queries cannot saturate.
    choices = {
        "+avx512vnni": Instructions("vnni", 16, 4, 6, 127),
        "+avx512bw": Instructions("pairs", 16, 4, 4, 63),
        "+avxvnni": Instructions("vnni", 8, 2, 6, 127),
        "+avx2": Instructions("pairs", 8, 2, 4, 63),
    }
    present = (choices[name] for name in choices if name in features.split(","))
    return next(present, Instructions("portable", 4, 2, 4, 127))


INSTRUCTIONS = _instructions()
BLOCK, TILE_ROWS = INSTRUCTIONS.words * INSTRUCTIONS.vectors, INSTRUCTIONS.rows
QUERY_LEVELS, POINT_LEVELS, QUERY_OFFSET = INSTRUCTIONS.levels, 127, INSTRUCTIONS.levels + 1
ROW_BYTES = 64  # rows of codes are padded with zeros to a multiple of this

_BYTE, _WORD = ir.IntType(8), ir.IntType(32)
_WORDS = ir.VectorType(_WORD, INSTRUCTIONS.words)
_BYTES = ir.VectorType(_BYTE, 4 * INSTRUCTIONS.words)


def _call(builder: Jit, name: str, result: Jit, *operands: Jit) -> Jit:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _add_products(builder: Jit, total: Jit, unsigned: Jit, signed: Jit) -> Jit:
    """To each 32-bit lane, the four products of the bytes in it."""
    words = INSTRUCTIONS.words
    if INSTRUCTIONS.kind == "vnni":
        return _call(
            builder, f"llvm.x86.avx512.vpdpbusd.{32 * words}", _WORDS, total, unsigned, signed
        )
    unsigned, signed = builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)
    if INSTRUCTIONS.kind == "pairs":
        halves = ir.VectorType(ir.IntType(16), 2 * words)
        names = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if words == 16 else names
        pairs = _call(builder, f"llvm.x86.{names[0]}", halves, unsigned, signed)
        fours = _call(builder, f"llvm.x86.{names[1]}", _WORDS, pairs, halves([1] * 2 * words))
        return builder.add(total, fours)
    wide = ir.VectorType(_WORD, 4 * words)
    products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    for byte in range(4):
        every_fourth = _WORDS(list(range(byte, 4 * words, 4)))
        total = builder.add(total, builder.shuffle_vector(products, products, every_fourth))
    return total


def _address(builder: Jit, start: Jit, kind: Jit, *offsets: Jit) -> Jit:
    """Offsets are in bytes."""
    address = builder.bitcast(start, _BYTE.as_pointer())
    for offset in offsets:
        offset = cgutils.intp_t(offset) if isinstance(offset, int) else offset
        address = builder.gep(address, [offset], source_etype=_BYTE)
    return builder.bitcast(address, kind.as_pointer())


def _read(builder: Jit, start: Jit, kind: Jit, *offsets: Jit) -> Jit:
    return builder.load(_address(builder, start, kind, *offsets), align=4, typ=kind)


def _prefetch(builder: Jit, start: Jit, *offsets: Jit) -> None:
    address = _address(builder, start, _BYTE, *offsets)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _WORD(0), _WORD(3), _WORD(1))


def _repeated(builder: Jit, word: Jit) -> Jit:
    first = builder.insert_element(_WORDS(ir.Undefined), word, _WORD(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


@intrinsic
def tile_products(
    context: Jit, rows: Jit, stride: Jit, words: Jit, block: Jit, starts: Jit, out: Jit
) -> Jit:
    """Fill ``out`` (TILE_ROWS, BLOCK) with ``starts`` (TILE_ROWS,) plus the products of signed
    ``rows`` with the unsigned queries of ``block``, which is (words, BLOCK, 4)."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        rows, stride, words, block, starts, out = values
        size, vectors = 4 * INSTRUCTIONS.words, range(INSTRUCTIONS.vectors)

        def times(index: Jit, factor: int) -> Jit:
            return builder.mul(index, index.type(factor))

        firsts = [
            _repeated(builder, _read(builder, starts, _WORD, 4 * r)) for r in range(TILE_ROWS)
        ]
        totals = [[cgutils.alloca_once_value(builder, first) for _ in vectors] for first in firsts]
        with cgutils.for_range(builder, words) as loop:
            at = times(loop.index, 4 * BLOCK)
            queries = [_read(builder, block, _WORDS, at, v * size) for v in vectors]
            for r, row in enumerate(totals):
                word = _read(builder, rows, _WORD, times(stride, r), times(loop.index, 4))
                point = _repeated(builder, word)
                for total, query in zip(row, queries, strict=True):
                    builder.store(_add_products(builder, builder.load(total), query, point), total)
            # The rows of the tile after next, in order; the processor would not guess them.
            _prefetch(builder, rows, times(stride, 2 * TILE_ROWS), times(loop.index, 4 * TILE_ROWS))
        for r, row in enumerate(totals):
            for v, total in enumerate(row):
                target = _address(builder, out, _WORDS, 4 * r * BLOCK + v * size)
                builder.store(builder.load(total), target, align=4)

    return types.void(rows, types.intp, types.intp, block, starts, out), generate


@intrinsic
def row_products(context: Jit, rows: Jit, stride: Jit, query: Jit, out: Jit) -> Jit:
    """Fill ``out`` (TILE_ROWS,) for signed ``rows`` and one unsigned query, each ``stride`` long."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        rows, stride, query, out = values
        totals = [cgutils.alloca_once_value(builder, _WORDS(None)) for _ in range(TILE_ROWS)]
        with cgutils.for_range_slice(
            builder, stride.type(0), stride, stride.type(ROW_BYTES)
        ) as loop:
            for r, total in enumerate(totals):
                row = builder.mul(stride, stride.type(r))
                for part in range(0, ROW_BYTES, 4 * INSTRUCTIONS.words):
                    own = _read(builder, query, _WORDS, loop[0], part)
                    point = _read(builder, rows, _WORDS, row, loop[0], part)
                    builder.store(_add_products(builder, builder.load(total), own, point), total)
                _prefetch(
                    builder, rows, row, loop[0], builder.mul(stride, stride.type(2 * TILE_ROWS))
                )
        for r, total in enumerate(totals):
            name = f"llvm.vector.reduce.add.v{INSTRUCTIONS.words}i32"
            builder.store(
                _call(builder, name, _WORD, builder.load(total)),
                _address(builder, out, _WORD, 4 * r),
            )

    return types.void(rows, types.intp, query, out), generate


@intrinsic
def as_floats(context: Jit, lanes: Jit) -> Jit:
    kind = ir.VectorType(ir.FloatType(), lanes.count)
    signature = Lanes(types.float32, lanes.count)(lanes)
    return signature, lambda _, builder, __, values: builder.sitofp(values[0], kind)


@intrinsic
def store_bytes(context: Jit, target: Jit, offset: Jit, lanes: Jit) -> Jit:
    """Of lanes that hold whole numbers from -128 to 255."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        whole = builder.fptosi(values[2], ir.VectorType(_WORD, lanes.count))
        kind = ir.VectorType(_BYTE, lanes.count)
        builder.store(
            builder.trunc(whole, kind), _address(builder, values[0], kind, values[1]), align=1
        )

    return types.void(target, types.intp, lanes), generate


@intrinsic
def as_bytes(context: Jit, start: Jit) -> Jit:
    signature = types.CPointer(types.int8)(start)
    return signature, lambda _, builder, __, values: _address(builder, values[0], _BYTE)
