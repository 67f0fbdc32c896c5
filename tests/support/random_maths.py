"""Random fusions of small integers, whose growth is bounded so that every order of sums is exact."""

import math
from dataclasses import dataclass
from random import Random

import numpy as np

import hopsack as hs

_EXACT = 2**23


class Dice(Random):
    def chance(self, probability):
        return self.random() < probability

    def pick(self, *options):
        return self.choice(options)

    def shuffled(self, items):
        return self.sample(list(items), len(items))


@dataclass(frozen=True)
class _Value:
    tensor: hs.Tensor
    letters: str
    """The size of each axis."""
    bound: int


class RandomMaths:
    def __init__(self, dice, sizes, dtype):
        self.dice, self.sizes, self.dtype = dice, sizes, dtype
        self.fixed = {letter for letter in sizes if dice.chance(0.4)}
        self.fusion, self.shapes = hs.Fusion(), []

    def input(self, letters):
        shape = tuple(self.sizes[n] if n in self.fixed else n for n in letters)
        self.shapes.append(letters)
        return _Value(self.fusion.input(f"x{len(self.shapes)}", shape, self.dtype), letters, 3)

    def aligned(self, value, letters):
        """`value` ready to broadcast against axes `letters`."""
        order = [value.letters.index(n) for n in letters if n in value.letters]
        moved = value.tensor if order == sorted(order) else hs.permute_dims(value.tensor, tuple(order))
        key = tuple(slice(None) if n in value.letters else None for n in letters)
        return moved[key] if None in key else moved

    def pointwise(self, value, others=()):
        dice = self.dice
        if dice.chance(0.3):
            return _Value(value.tensor + 1, value.letters, value.bound + 1)
        fitting = [other for other in others if set(other.letters) <= set(value.letters)]
        if fitting and dice.chance(0.6):
            other = dice.choice(fitting)
        else:
            letters = [n for n in value.letters if dice.chance(0.8)]
            other = self.input("".join(dice.shuffled(letters) if dice.chance(0.2) else letters))
        product = value.bound * other.bound
        function = dice.pick(hs.add, hs.subtract, hs.maximum, hs.multiply if product < 2**10 else hs.add)
        bound = product if function is hs.multiply else value.bound + other.bound
        return _Value(function(value.tensor, self.aligned(other, value.letters)), value.letters, bound)

    def reduced(self, value):
        count = min(self.dice.pick(1, 1, 1, 2), len(value.letters))
        gone = self.dice.sample(value.letters, count)
        function = self.dice.pick(hs.sum, hs.sum, hs.max, hs.min)
        function = function if all(self.sizes[n] for n in gone) else hs.sum
        tensor = function(value.tensor, axis=tuple(map(value.letters.index, gone)))
        growth = math.prod(self.sizes[n] for n in gone) if function is hs.sum else 1
        return _Value(tensor, "".join(n for n in value.letters if n not in gone), value.bound * growth)

    def multiplied(self, value):
        unused = [n for n in self.sizes if n not in value.letters]
        if len(value.letters) < 2 or not unused:
            return self.reduced(value)
        summed, new = value.letters[-1], self.dice.choice(unused)
        tensor = value.tensor @ self.aligned(
            self.input(self.dice.pick(summed + new, new + summed)), summed + new
        )
        return _Value(tensor, value.letters[:-1] + new, value.bound * 4 * self.sizes[summed])

    def moved(self, value):
        """The same shape, or a permutation of it, through a view, a join or a gather."""
        tensor, kind = value.tensor, self.dice.pick("permute", "flip", "shift", "reshape", "gather")
        if kind == "permute":
            letters = "".join(self.dice.shuffled(value.letters))
            return _Value(self.aligned(value, letters), letters, value.bound)
        if kind == "flip":
            tensor = tensor[..., ::-1]
        elif kind == "shift" and value.letters[-1] in self.fixed:
            tensor = hs.concat([tensor[..., 1:], tensor[..., :1]], axis=-1)
        elif kind == "reshape" and set(value.letters) <= self.fixed:
            tensor = hs.reshape(hs.reshape(tensor, (-1,))[::-1] + 0, tensor.shape)
        elif kind == "gather" and min(self.sizes.values()) > 3:
            tensor = hs.take(tensor, self.input(value.letters[0]).tensor.astype(hs.int32), axis=0)
        return _Value(tensor, value.letters, value.bound)

    def general(self, letters=None):
        """`letters` are the axes of the first input."""
        dice = self.dice
        values = [self.input(letters or "".join(dice.sample(list(self.sizes), dice.pick(1, 2, 2, 2, 2, 3))))]
        for _ in range(dice.randint(1, 4)):
            value = values[-1] if dice.chance(0.8) else dice.choice(values)
            step = dice.pick(None, None, None, self.reduced, self.reduced, self.multiplied, self.moved)
            result = step(value) if step and value.letters else self.pointwise(value, values)
            if step == self.reduced and dice.chance(0.4):  # as in a norm
                back = self.aligned(result, value.letters)
                result = _Value(value.tensor - back, value.letters, value.bound + result.bound)
            values += [result] * (result.bound < _EXACT)
        extra = [dice.choice(values[1:])] if values[2:] and dice.chance(0.3) else []
        for tensor in {id(value.tensor): value.tensor for value in (*extra, values[-1])}.values():
            self.fusion.output(tensor)

    def scanned(self):
        """A running sum or a sort, with pointwise work around it and perhaps a reduction after."""
        dice = self.dice
        value = self.input("".join(dice.sample(list(self.sizes), dice.pick(1, 2, 2, 3))))
        value = self.pointwise(value) if dice.chance(0.5) else value
        axis, kind = dice.randrange(len(value.letters)), dice.pick("sum", "sum", "sort", "argsort", "top")
        if kind == "sum":
            tensor = hs.cumulative_sum(value.tensor, axis=axis)
        elif kind == "top":
            tensor = hs.top_k(value.tensor, value.tensor.shape[axis], axis=axis)[0]
        else:
            tensor = getattr(hs, kind)(value.tensor, axis=axis, descending=dice.chance(0.5))
        value = _Value(tensor.astype(hs.float32) if dice.chance(0.3) else tensor, value.letters, 2**10)
        self.fusion.output(dice.pick(self.pointwise, self.reduced, self.moved, lambda x: x)(value).tensor)

    def matmul(self):
        dice, batch = self.dice, "B" * ("B" in self.sizes)
        wide = self.dtype.itemsize == 2
        a = self.input(batch + (dice.pick("MK", "MK", "KM") if wide else "MK"))
        b = self.input(dice.pick(batch, "") + (dice.pick("NK", "NK", "KN") if wide else "NK"))
        a, b = (self.pointwise(x) if wide and dice.chance(0.1) else x for x in (a, b))
        left, right = self.aligned(a, batch + "MK"), self.aligned(b, b.letters[:-2] + "KN")
        precision = "tf32" if self.dtype is hs.float32 else None
        value = _Value(hs.matmul(left, right, precision=precision).named("product"), batch + "MN", 2**15)
        while self.dtype.itemsize > 1 and dice.chance(0.35):
            value = self.pointwise(value)
        self.fusion.output(value.tensor)

    def chained(self):
        """Two products, of which the first gives the second its A operand."""
        self.fixed |= {"D", "N"}
        x, w, v = (self.aligned(self.input(self.dice.pick(n, n[::-1])), n) for n in ("MD", "DK", "KN"))
        hidden = hs.relu(hs.matmul(x, w, dtype=hs.float32).named("first")).named("hidden")
        self.fusion.output((hidden.astype(self.dtype).named("rounded") @ v).named("product"))

    def mask(self):
        """A random test of the positions along M and N, for the first input."""
        dice, (rows, columns) = self.dice, self.first.shape
        m, n = hs.arange(rows)[:, None], hs.arange(columns)

        def one():
            k, step = dice.randint(-6, 12), dice.pick(2, 3, 8)
            tests = n <= m + k, n > 2 * m - k, abs(n - m) < k, n // step == m // 2, (n - m) % step == 0, n < k
            return dice.pick(*tests, n <= m + (columns - rows))

        return dice.pick(one(), one(), one() & one(), one() | one(), ~one())

    def masked(self):
        """A fold in which a mask on positions leaves only some terms."""
        self.first = self.input("MN").tensor
        x = self.pointwise(_Value(self.first, "MN", 3)).tensor
        fold, fill = self.dice.pick((hs.sum, 0), (hs.sum, 0), (hs.max, -math.inf), (hs.min, math.inf))
        x = hs.where(self.mask(), x, fill)
        total = x @ self.input("NK").tensor if fill == 0 and self.dice.chance(0.5) else fold(x, axis=1)
        self.fusion.output(total.named("fold") + 1 if self.dice.chance(0.5) else total.named("fold"))

    def online(self):
        """Sums of positive terms that follow a maximum. They are not exact, but nothing in them cancels."""
        dice, self.first = self.dice, self.input("MN").tensor
        x = self.first * dice.pick(1, 0.5, 5, -9)
        if dice.chance(0.5):
            x = hs.where(self.mask(), x, -math.inf)
        top = hs.max(x, axis=1).named("top")
        powers = hs.exp(x - top[:, None])
        total = hs.sum(powers, axis=1).named("total")
        result = dice.pick(total * 2, weights := powers / total[:, None], None)
        if result is None:
            labels = dice.pick("mk", "mk", "km")
            result = hs.einsum(f"mn,nk->{labels}", weights, abs(self.input("NK").tensor)).named("fold") * 2
        self.fusion.output(result.astype(hs.bfloat16) if dice.chance(0.3) else result)
        if dice.chance(0.2):
            self.fusion.output(top + 1)

    def arrays(self, sizes, seed, layouts):
        random = np.random.default_rng(seed)
        arrays = []
        for letters, layout in zip(self.shapes, layouts, strict=True):
            shape = [sizes[n] for n in letters]
            row = {"padded": -(-shape[-1] // 16) * 16, "offset": shape[-1] + 1}.get(layout) if shape else None
            array = np.array(random.integers(-3, 4, [*shape[:-1], row] if row else shape), self.dtype.numpy)
            if row:
                array = array[..., 1:] if layout == "offset" else array[..., : shape[-1]]
            arrays.append(array.copy(order="F") if layout == "fortran" else array)
        return arrays
