"""An explicit SIMD value for Numba: a few vector registers' worth of numbers, one per query.

LLVM's auto-vectoriser neither keeps blocks of accumulators in registers nor stays in float32
around Python constants. Spelling the vectors out does both, on any processor.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from torchdensity._runtime.compiling import Jit, cgutils


def _widths_in_bytes() -> tuple[int, int]:
    """Of a block's lanes, and of a part of them: four parts must fit in half the vector registers."""
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    return (256, 256) if "+avx512f" in features else (128, 64) if "+avx2" in features else (64, 64)


LANE_BYTES, PART_BYTES = _widths_in_bytes()


class Lanes(types.Type):
    def __init__(self, dtype: Jit, count: int | None = None) -> None:
        self.dtype = dtype
        self.count = count or LANE_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Lanes({dtype}, {self.count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Jit, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _broadcast(builder: Jit, scalar: Jit, count: int) -> Jit:
    undefined = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(ir.IntType(32), count)(None))


class Traced:
    """Lanes during code generation: Python arithmetic on it emits vector instructions."""

    def __init__(self, builder: Jit, value: Jit) -> None:
        self.builder, self.value = builder, value

    @property
    def single(self) -> bool:
        return isinstance(self.value.type.element, ir.FloatType)

    def like(self, other: Jit) -> "Traced":
        if isinstance(other, Traced):
            return other
        kind = self.value.type
        return Traced(self.builder, _broadcast(self.builder, kind.element(other), kind.count))

    def emit(self, instruction: str, *operands: Jit, **options: Jit) -> "Traced":
        values = [self.like(operand).value for operand in operands]
        return Traced(self.builder, getattr(self.builder, instruction)(*values, **options))

    def compare(self, relation: str, other: Jit) -> "Traced":
        integer = isinstance(self.value.type.element, ir.IntType)
        emit = self.builder.icmp_signed if integer else self.builder.fcmp_ordered
        return Traced(self.builder, emit(relation, self.value, self.like(other).value))

    def cast(self, element: Jit) -> "Traced":
        kind = ir.VectorType(element, self.value.type.count)
        return Traced(self.builder, self.builder.bitcast(self.value, kind))

    # "contract" allows fused multiply-adds and nothing else: infinities keep their meaning.
    def __add__(self, other: Jit) -> "Traced":
        return self.emit("fadd", self, other, flags=["contract"])

    def __sub__(self, other: Jit) -> "Traced":
        return self.emit("fsub", self, other, flags=["contract"])

    def __mul__(self, other: Jit) -> "Traced":
        return self.emit("fmul", self, other, flags=["contract"])

    def __truediv__(self, other: Jit) -> "Traced":
        return self.emit("fdiv", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Jit) -> "Traced":
        return self.like(other) - self

    def __rtruediv__(self, other: Jit) -> "Traced":
        return self.like(other) / self

    def __neg__(self) -> "Traced":
        return self * -1.0

    def __lt__(self, other: Jit) -> "Traced":
        return self.compare("<", other)

    def __gt__(self, other: Jit) -> "Traced":
        return self.compare(">", other)


def _where(mask: Traced, chosen: Jit, other: Jit) -> Traced:
    return (chosen if isinstance(chosen, Traced) else other).emit("select", mask, chosen, other)


def _sqrt(x: Traced) -> Traced:
    kind = x.value.type
    name = f"llvm.sqrt.v{kind.count}f{32 if x.single else 64}"
    root = cgutils.get_or_insert_function(x.builder.module, ir.FunctionType(kind, [kind]), name)
    return Traced(x.builder, x.builder.call(root, [x.value]))


@functools.cache
def _exp_coefficients(degree: int) -> list[float]:
    """A near-minimax polynomial for exp on +-log(2)/2 that is exactly 1 at 0; highest power first."""
    half = math.log(2) / 2
    taylor = np.polynomial.Polynomial([1 / math.factorial(n + 1) for n in range(20)])
    fit = np.polynomial.Chebyshev.interpolate(taylor, degree - 1, [-half, half])
    return [*map(float, fit.convert(kind=np.polynomial.Polynomial).coef[::-1]), 1.0]


def _exp(x: Traced) -> Traced:
    """exp(x) for x below overflow; zero for NaN and wherever the result would be near subnormal."""
    bits, mantissa, degree, lowest = (32, 23, 5, -80.0) if x.single else (64, 52, 9, -690.0)
    # Adding this constant rounds to a whole number and leaves it in the low mantissa bits.
    rounder = 1.5 * 2.0**mantissa
    rounded = x * (1 / math.log(2)) + rounder
    rest = x - (rounded - rounder) * math.log(2)
    result, *lower = _exp_coefficients(degree)
    series = x.like(result)
    for coefficient in lower:
        series = series * rest + coefficient
    power = rounded.cast(ir.IntType(bits))
    scaled = power.emit("add", power.emit("shl", power, mantissa), series.cast(ir.IntType(bits)))
    return _where(x > lowest, scaled.cast(x.value.type.element), 0.0)


xp = SimpleNamespace(
    where=_where,
    sqrt=_sqrt,
    exp=_exp,
    maximum=lambda a, b: _where(a > b, a, b),
    minimum=lambda a, b: _where(a < b, a, b),
    static_range=range,
)


def _register(name: Jit, formula: Callable[..., Jit], results: int) -> None:
    """Make calls to ``name`` in jitted code emit ``formula``; scalars spread over the first lanes."""
    parameters = inspect.signature(formula).parameters

    def first_lanes(kinds: Jit) -> Jit:
        return next((kind for kind in kinds if isinstance(kind, Lanes)), None)

    def typer(*kinds: Jit) -> Jit:
        lanes = first_lanes(kinds)
        return types.UniTuple(lanes, results) if lanes is not None and results > 1 else lanes

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        lanes = first_lanes(signature.args)
        operands = []
        for kind, value in zip(signature.args, values, strict=True):
            if not isinstance(kind, Lanes):
                dtype = lanes.dtype
                value = _broadcast(builder, context.cast(builder, value, kind, dtype), lanes.count)
            operands.append(Traced(builder, value))
        result = formula(*operands)
        if results == 1:
            return operands[0].like(result).value
        parts = [operands[0].like(part).value for part in result]
        return context.make_tuple(builder, signature.return_type, parts)

    typer.__signature__ = inspect.signature(formula)  # type: ignore[attr-defined]
    type_callable(name)(lambda context: typer)
    others = [types.Any] * (len(parameters) - 1)
    lower_builtin(name, Lanes, *others)(generate)
    if len(parameters) == 2:
        lower_builtin(name, types.Number, Lanes)(generate)


def lanewise(formula: Callable[..., Jit], results: int = 1) -> Jit:
    """Make a function of lanes, written with ``xp`` and arithmetic, callable from jitted code."""
    _register(formula, formula, results)
    return formula


for _operators in (
    (operator.add, operator.iadd),
    (operator.sub, operator.isub),
    (operator.mul, operator.imul),
):
    for _operator in _operators:
        _register(_operator, _operators[0], 1)

exp, sqrt = lanewise(xp.exp), lanewise(xp.sqrt)
maximum, minimum = lanewise(xp.maximum), lanewise(xp.minimum)


@lanewise
def log_floor(x: Traced) -> Traced:
    """At most 0.06 below log(x), read off the bits; zero and subnormals count as the least normal."""
    bits, mantissa, bias = (32, 23, 127) if x.single else (64, 52, 1023)
    whole = x.builder.sitofp(x.cast(ir.IntType(bits)).value, x.value.type)
    return Traced(x.builder, whole) * (math.log(2) / 2**mantissa) - bias * math.log(2)


def _vector_address(builder: Jit, start: Jit, offset: Jit, element: Jit, count: int) -> Jit:
    address = builder.gep(start, [offset], source_etype=element)
    return builder.bitcast(address, ir.VectorType(element, count).as_pointer())


@intrinsic
def pointer(context: Jit, array: Jit, offset: Jit) -> Jit:
    """The address of a flat element of an array, or a pointer moved along."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        start = values[0]
        if isinstance(array, types.Array):
            start = context.make_array(array)(context, builder, start).data
        return builder.gep(start, [values[1]], source_etype=context.get_data_type(array.dtype))

    return types.CPointer(array.dtype)(array, types.intp), generate


@intrinsic
def cache_line(context: Jit, start: Jit) -> Jit:
    """The first address from ``start`` on that begins a cache line."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        address = builder.ptrtoint(values[0], cgutils.intp_t)
        skip = builder.and_(builder.neg(address), address.type(63))
        raw = builder.bitcast(values[0], cgutils.voidptr_t)
        return builder.bitcast(builder.gep(raw, [skip], source_etype=ir.IntType(8)), values[0].type)

    return start(start), generate


@intrinsic
def call(context: Jit, address: Jit, *arguments: Jit) -> Jit:
    """Call a ``stage`` by its address, with pointers and whole numbers."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        given = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(cgutils.intp_t, [value.type for value in given])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.intp(types.intp, types.StarArgTuple(arguments)), generate


@intrinsic
def lane_count(context: Jit, source: Jit) -> Jit:
    """How many elements of ``source`` make lanes, as a constant that the optimiser can see."""
    return types.intp(source), lambda *_: cgutils.intp_t(Lanes(source.dtype).count)


@intrinsic
def choose(context: Jit, condition: Jit, chosen: Jit, other: Jit) -> Jit:
    """``chosen if condition else other``, with no branch to mispredict."""
    return chosen(types.boolean, chosen, chosen), lambda _, builder, __, values: builder.select(
        *values
    )


@intrinsic
def spread(context: Jit, source: Jit, value: Jit) -> Jit:
    """Lanes of the element type of ``source``, all equal to ``value``."""
    lanes = Lanes(source.dtype)

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        return _broadcast(builder, values[1], lanes.count)

    return lanes(source, source.dtype), generate


def _generate_load(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
    kind = context.get_value_type(signature.return_type)
    address = _vector_address(builder, values[0], values[1], kind.element, kind.count)
    return builder.load(address, align=4, typ=kind)


@intrinsic
def load(context: Jit, source: Jit, offset: Jit) -> Jit:
    return Lanes(source.dtype)(source, types.intp), _generate_load


def _part(source: Jit) -> Lanes:
    return Lanes(source.dtype, PART_BYTES * 8 // source.dtype.bitwidth)


@intrinsic
def part_count(context: Jit, source: Jit) -> Jit:
    return types.intp(source), lambda *_: cgutils.intp_t(_part(source).count)


@intrinsic
def load_part(context: Jit, source: Jit, offset: Jit) -> Jit:
    """As many lanes as a loop with four accumulators can keep in registers."""
    return _part(source)(source, types.intp), _generate_load


@intrinsic(prefer_literal=True)
def load_some(context: Jit, source: Jit, offset: Jit, count: Jit) -> Jit:
    """Lanes of another, constant, length."""
    return Lanes(source.dtype, count.literal_value)(source, types.intp, count), _generate_load


@intrinsic
def store(context: Jit, target: Jit, offset: Jit, lanes: Jit) -> Jit:
    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        kind = values[2].type
        address = _vector_address(builder, values[0], values[1], kind.element, kind.count)
        builder.store(values[2], address, align=4)

    return types.void(target, types.intp, Lanes(target.dtype, lanes.count)), generate


@intrinsic
def widened(context: Jit, lanes: Jit) -> Jit:
    wide = ir.VectorType(ir.DoubleType(), lanes.count)
    signature = Lanes(types.float64, lanes.count)(lanes)
    return signature, lambda _, builder, __, values: builder.fpext(values[0], wide)


@intrinsic
def accumulate(context: Jit, target: Jit, offset: Jit, lanes: Jit) -> Jit:
    """Add lanes to float64 memory, so that long float32 sums do not drift."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        wide = ir.VectorType(ir.DoubleType(), lanes.count)
        address = _vector_address(builder, values[0], values[1], wide.element, wide.count)
        total = builder.fadd(
            builder.load(address, align=8, typ=wide), builder.fpext(values[2], wide)
        )
        builder.store(total, address, align=8)

    return types.void(types.CPointer(types.float64), types.intp, lanes), generate


@intrinsic
def any_above(context: Jit, left: Jit, right: Jit) -> Jit:
    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        mask = builder.bitcast(builder.fcmp_ordered(">", *values), ir.IntType(left.count))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(left, left), generate


def _across_lanes(operation: str) -> Jit:
    def reduce(context: Jit, lanes: Jit) -> Jit:
        def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
            element = values[0].type.element
            operands = [element(-0.0), values[0]] if operation == "fadd" else [values[0]]
            kind = ir.FunctionType(element, [operand.type for operand in operands])
            name = f"llvm.vector.reduce.{operation}.v{lanes.count}f{lanes.dtype.bitwidth}"
            function = cgutils.get_or_insert_function(builder.module, kind, name)
            return builder.call(
                function, operands, fastmath=["reassoc" if operation == "fadd" else "nnan"]
            )

        return lanes.dtype(lanes), generate

    return intrinsic(reduce)


largest, lane_sum = _across_lanes("fmax"), _across_lanes("fadd")


@intrinsic
def prefetch(context: Jit, source: Jit, offset: Jit) -> Jit:
    """Start bringing a cache line to the second-level cache; any address is safe."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        element, word = context.get_data_type(source.dtype), ir.IntType(32)
        address = builder.gep(values[0], [values[1]], source_etype=element)
        address = builder.bitcast(address, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, word(0), word(2), word(1)])

    return types.void(source, types.intp), generate
