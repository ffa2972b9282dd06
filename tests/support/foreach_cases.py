"""Cases, as cases.py describes them, of `foreach_scaled_mm`."""

import dataclasses
from dataclasses import dataclass

import qgemm
from tests.support.cases import Case, Gemm
from tests.support.operands import BF16, FP16, FP32, INT8

FIELDS = ("a", "b", "a_scales", "b_scales", "bias", "out")


@dataclass(frozen=True)
class Foreach(Case):
    """The first problem has the shape that is asked for, and the names of a `Gemm`'s arguments.

    Each other has a shape of its own, and names such as a1.
    """

    first: Gemm
    others: tuple[tuple[Gemm, tuple[int, int, int]], ...] = ()
    allocates: bool = False  # then every result has the dtype of the first

    tokens = "a"

    @property
    def gemms(self):
        """By the suffix of their arguments' names."""
        gemms = {"": self.first} | {str(i): gemm for i, (gemm, _) in enumerate(self.others, 1)}
        if self.allocates:
            return {end: dataclasses.replace(g, out=self.first.out) for end, g in gemms.items()}
        return gemms

    @property
    def writes(self):
        return () if self.allocates else tuple(f"out{end}" for end in self.gemms)

    def arguments(self, m, n, k, draw):
        shapes = [(m, n, k), *(shape for _, shape in self.others)]
        return {
            name + end: tensor
            for (end, gemm), shape in zip(self.gemms.items(), shapes, strict=True)
            for name, tensor in gemm.arguments(*shape, draw).items()
            if name != "out" or not self.allocates
        }

    def lists(self, arguments):
        """The keyword arguments of the public function."""
        ends = ["", *(str(i + 1) for i in range(len(self.others)))]
        lists = {name: [arguments.get(name + end) for end in ends] for name in FIELDS}
        lists["biases"], out = lists.pop("bias"), lists.pop("out")
        return lists | ({"out_dtype": self.first.out} if self.allocates else {"out": out})

    def call(self, **arguments):
        return qgemm.foreach_scaled_mm(**self.lists(arguments))

    def check(self, arguments, results):
        for (end, gemm), result in zip(self.gemms.items(), results, strict=True):
            own = {name: arguments[name + end] for name in FIELDS if name + end in arguments}
            assert result.dtype == gemm.out
            gemm.check(own, [result])


FOREACH_FP8 = Foreach(
    "foreach_fp8",
    Gemm("", bias=BF16),
    (
        (Gemm("", a_scales="tensor", b_scales="tensor", out=FP16, bias=FP32), (3, 21, 100)),
        (Gemm(""), (0, 16, 48)),
    ),
)
NEW_FOREACH = Foreach(
    "new_foreach_int8", Gemm("", INT8, INT8), ((Gemm("", bias=BF16), (5, 16, 48)),), allocates=True
)
FOREACH = [FOREACH_FP8, NEW_FOREACH]
