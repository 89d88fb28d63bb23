"""The ops that XLA may compile. They are lists, so that every worker and rerun chooses alike."""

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
# XLA is slower than TensorFlow's own kernels at these on a CPU.
FOR_GPUS = FOR_ANY_DEVICE | set(
    """
    AvgPool Bitcast Conv2D DepthwiseConv2dNative FusedBatchNormV3 GatherV2 Imag MaxPool RFFT Real
    ResourceGather StatelessRandomGetKeyCounter StatelessRandomNormalV2
    StatelessRandomUniformFullIntV2 StatelessRandomUniformV2
    """.split()  # noqa: SIM905
)
# What Keras's own metrics need besides. No loop is among them, and no assertion, which XLA would
# drop.
FOR_METRICS = FOR_ANY_DEVICE | set(
    """
    ArgMax ArgMin AssignAddVariableOp AssignSubVariableOp Bitcast BitwiseAnd Ceil Cumsum DivNoNan
    Floor GatherV2 IdentityN InTopKV2 IsFinite IsNan PlaceholderWithDefault Rank ReverseV2 Round
    ScatterNd Sign SoftmaxCrossEntropyWithLogits TopKV2 UnsortedSegmentSum
    """.split()  # noqa: SIM905
)
