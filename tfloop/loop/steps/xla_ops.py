"""What XLA may compile.

The ops are listed, and not found by trial, so that every worker and every rerun chooses alike.
"""

from collections.abc import Sequence

import keras
from tensorflow.python.framework.config import is_op_determinism_enabled

from tfloop.cluster.replica_group import ReplicaGroup

# Ops that change only the shape or the type of a tensor.
RESHAPING = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims"}
# Ops that XLA compiles well on any device. Any other op, a loop for one, rules it out.
FOR_ANY_DEVICE = RESHAPING | set(
    """
    Abs AddN AddV2 All Any AssignVariableOp BatchMatMulV2 BiasAdd BroadcastTo ConcatV2 Const Einsum
    Elu EnsureShape Equal Erf Erfc Exp Fill FloorDiv FloorMod Greater GreaterEqual LeakyRelu Less
    LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul Max Maximum Mean Min
    Minimum Mul MulNoNan Neg NoOp NotEqual OneHot OnesLike Pack Pad Placeholder Pow Prod Range
    ReadVariableOp RealDiv Relu Relu6 Rsqrt Select SelectV2 Selu Shape Sigmoid Size Slice Softmax
    Softplus Split SplitV Sqrt Square SquaredDifference StopGradient StridedSlice Sub Sum Tanh Tile
    Transpose Unpack ZerosLike
    """.split()  # noqa: SIM905
)
# With the ops that XLA compiles well for a GPU. On a CPU, TensorFlow's own kernels are faster.
FOR_GPUS = FOR_ANY_DEVICE | set(
    """
    AvgPool Bitcast Conv2D DepthwiseConv2dNative FusedBatchNormV3 GatherV2 Imag MaxPool RFFT Real
    ResourceGather StatelessRandomGetKeyCounter StatelessRandomNormalV2
    StatelessRandomUniformFullIntV2 StatelessRandomUniformV2
    """.split()  # noqa: SIM905
)
# With the ops that Keras's own metrics need. No loop is among them, and no assertion, which XLA
# would drop.
FOR_METRICS = FOR_ANY_DEVICE | set(
    """
    ArgMax ArgMin AssignAddVariableOp AssignSubVariableOp Bitcast BitwiseAnd Ceil Cumsum DivNoNan
    Floor GatherV2 IdentityN InTopKV2 IsFinite IsNan PlaceholderWithDefault Rank ReverseV2 Round
    ScatterNd Sign SoftmaxCrossEntropyWithLogits TopKV2 UnsortedSegmentSum
    """.split()  # noqa: SIM905
)


def for_models(group: ReplicaGroup) -> set[str]:
    """Returns the ops that a model may consist of, for XLA to compile it on these replicas."""
    if group.on_gpu and may_scatter(group):
        return FOR_GPUS
    return FOR_ANY_DEVICE


def may_scatter(group: ReplicaGroup) -> bool:
    """Tells whether XLA's scatters may be used. On a GPU they are not deterministic."""
    return not (group.on_gpu and is_op_determinism_enabled())


def can_reach(group: ReplicaGroup, variables: Sequence[keras.Variable]) -> bool:
    """Tells whether XLA can use all of `variables`: on a GPU, it cannot use an int32 variable.

    TensorFlow keeps those in the host's memory.
    """
    return not (group.on_gpu and any(variable.dtype == "int32" for variable in variables))
