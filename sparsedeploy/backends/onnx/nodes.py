"""A builder of ONNX graphs, with the arithmetic that its parts share."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from sparsedeploy.arrays import Array

Form = Literal["float32", "float64", "plain"]
# Scales differences of at least 1e-18 to more than 1, and keeps those up to 1e20 finite.
STEP_SLOPE = 2.0**60


@dataclass(frozen=True, eq=False)
class Tensor:
    """A named tensor `x` that represents `x * scale + shift`.

    The next matrix product folds the scale and the shift into its weights and bias.
    """

    x: str
    scale: Array
    shift: Array

    @classmethod
    def from_unscaled(cls, x: str, width: int) -> Tensor:
        return cls(x, np.ones(width), np.zeros(width))


class Graph:
    """Nodes and constants with generated names. A call adds a node and returns its output name.

    An operand that is not a tensor name becomes a constant in the graph's precision.
    """

    def __init__(self, form: Form) -> None:
        self.is_plain, self.is_double = form == "plain", form == "float64"
        self.nodes: list[Any] = []
        self.constants: list[TensorProto] = []
        self.outputs: list[Any] = []
        self.cluster: str | None = None  # The tensor of each row's cluster, once it is added.

    def declare_output(
        self, name: str, width: int | None = None, data_type: int = TensorProto.FLOAT
    ) -> None:
        """Make a tensor an output, with `width` columns or else with one value for each row."""
        shape: list[str | int] = ["N", width] if width else ["N"]
        self.outputs.append(helper.make_tensor_value_info(name, data_type, shape))

    def add_constant(self, value: Any, dtype: Any = None) -> str:
        array = np.asarray(value, dtype or (np.float64 if self.is_double else np.float32))
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return str(self.constants[-1].name)

    def add_float32_constant(self, value: Any) -> str:
        """Add a float32 constant, whatever the graph's precision."""
        return self.add_constant(value, np.float32)

    def __call__(self, operator: str, *operands: Any, name: str = "", **attributes: Any) -> str:
        # A vector is written as a row, since OpenCV 4 takes it for a column.
        inputs = [
            x if isinstance(x, str) else self.add_constant(np.atleast_2d(x)) for x in operands
        ]
        name = name or f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def cast_to_float32(self, x: str) -> str:
        return self("Cast", x, to=TensorProto.FLOAT) if self.is_double else x

    def cast_to_precision(self, x: str) -> str:
        """Cast from float32 to the graph's precision."""
        return self("Cast", x, to=TensorProto.DOUBLE) if self.is_double else x

    def apply_scaling(self, tensor: Tensor) -> str:
        """Return a tensor that holds `x * scale + shift`."""
        x = tensor.x if (tensor.scale == 1).all() else self("Mul", tensor.x, tensor.scale)
        return self("Add", x, tensor.shift) if tensor.shift.any() else x

    def add_affine(self, tensor: Tensor, weights: Array, bias: Array) -> str:
        if not len(weights):  # Without inputs, the tensor is one column of zeros.
            return self("Gemm", tensor.x, np.zeros((1, len(bias))), bias)
        bias = bias + tensor.shift @ weights
        return self("Gemm", tensor.x, weights * tensor.scale[:, None], bias)

    def gather_indices(self, x: str, indices: Any, axis: int = 1) -> str:
        return self("Gather", x, self.add_constant(indices, np.int32), axis=axis)

    def is_zero(self, x: str) -> str:
        """Return 1 where x == 0 and otherwise 0, without a Boolean tensor."""
        return self._indicate_zero(self("Abs", x))

    def is_positive(self, x: str) -> str:
        return self("Sub", [1.0], self._indicate_zero(self("Relu", x)))

    def _indicate_zero(self, magnitude: str) -> str:
        return self("Relu", self("Sub", [1.0], self("Mul", magnitude, [STEP_SLOPE])))

    def select_values(self, condition: Any, chosen: Any, otherwise: Any) -> str:
        """Select by a `condition` of 1 or 0. Both alternatives must be finite."""
        others = self("Mul", self("Sub", [1.0], condition), otherwise)
        return self("Add", self("Mul", condition, chosen), others)

    def encode_argmax(self, scores: str) -> str:
        """Return the one-hot encoding of each row's maximum, for float32 `scores`."""
        if self.is_plain:
            return self("Softmax", self("Mul", scores, [2.0**24]), axis=1)
        return self.cast_to_precision(self("Hardmax", scores, axis=1))
