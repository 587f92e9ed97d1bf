"""TensorFlow's ops by how they treat their axes. One that is not here gets whole inputs."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# One input, and an output of its shape.
UNARY = _names("""
    Abs Acos Acosh Angle AsString Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e
    Bucketize Cast Ceil CheckNumerics CheckNumericsV2 ComplexAbs Conj Cos Cosh DebugIdentityV2
    Digamma Elu Erf Erfc Erfinv Exp Expm1 Floor Identity Imag Inv Invert IsFinite IsInf IsNan
    LeakyRelu Lgamma Log Log1p LogicalNot Ndtri Neg OnesLike PopulationCount Real Reciprocal Relu
    Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square
    StaticRegexFullMatch StaticRegexReplace StopGradient StringLength StringLower StringStrip
    StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper
    Tan Tanh ZerosLike FakeQuantWithMinMaxArgs
""")

# Several inputs, which broadcast against each other.
ELEMENTWISE = _names("""
    Add AddN AddV2 ApproximateEqual Atan2 Betainc BitwiseAnd BitwiseOr BitwiseXor ClipByValue
    Complex Div DivNoNan EluGrad Equal FakeQuantWithMinMaxArgsGradient FloorDiv FloorMod Greater
    GreaterEqual Igamma Igammac InvGrad LeakyReluGrad LeftShift Less LessEqual LogicalAnd LogicalOr
    Maximum Minimum Mod Mul MulNoNan NextAfter NotEqual Polygamma Pow RealDiv ReciprocalGrad
    Relu6Grad ReluGrad RightShift RsqrtGrad SelectV2 SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad
    SqrtGrad SquaredDifference StringJoin Sub TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
    Zeta
""")

# They act on this many last axes of their first input, and keep the axes before those.
ON_LAST_AXES = {
    **dict.fromkeys(_names("Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB"), 1),
    **dict.fromkeys(
        _names("""
            FFT2D IFFT2D RFFT2D IRFFT2D MatrixBandPart MatrixInverse Cholesky MatrixDeterminant
            LogMatrixDeterminant MatrixDiagPartV3 MatrixSolve Qr Svd SelfAdjointEigV2
        """),
        2,
    ),
    **dict.fromkeys(_names("AdjustContrastv2 AdjustHue AdjustSaturation"), 3),
}

# They treat each entry of the first axis by itself. A letter for each input, and then each output:
# r has that axis first, s is a shape that begins with its size, + is a sum over it, and . has none.
_BY_FIRST_AXIS = {
    "r:r": "AvgPool AvgPool3D MaxPool MaxPool3D LRN DepthToSpace SpaceToDepth ExtractImagePatches"
    " ExtractVolumePatches",
    "r:rr": "MaxPoolWithArgmax",
    "r.:r": "Conv Conv2D Conv3D DepthwiseConv2dNative Dilation2D ResizeArea ResizeBicubic"
    " ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad",
    "r...:r": "ScaleAndTranslate",
    "rr:r": "ResizeBicubicGrad ResizeBilinearGrad LowerBound UpperBound",
    "rr.:r": "InTopKV2",
    "rr..:r": "ImageProjectiveTransformV3 ScaleAndTranslateGrad",
    "rr:rr": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    "rrr:r": "LRNGrad MaxPoolGrad MaxPoolGradGrad MaxPool3DGrad MaxPool3DGradGrad",
    "sr:r": "AvgPoolGrad AvgPool3DGrad",
    "s.r:r": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "r.r:+": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
}
BY_FIRST_AXIS = {name: form for form, names in _BY_FIRST_AXIS.items() for name in names.split()}

# The same, when they use stored statistics.
NORMALISING = {"FusedBatchNormV3": "r....:r.....", "FusedBatchNormGradV3": "rr....:r++.."}

CALLS = _names("PartitionedCall StatefulPartitionedCall")
BRANCHES = _names("If StatelessIf Case StatelessCase")
LOOPS = _names("While StatelessWhile")

REDUCTIONS = _names("Sum Mean Max Min Prod All Any")

# Linear in these inputs together, so they can run on summands. None means all of them.
LINEAR = {
    **dict.fromkeys(_names("Identity Reshape Transpose Squeeze ExpandDims Neg Sum"), (0,)),
    **dict.fromkeys(_names("Add AddV2 AddN Pack")),
}
# These make more values, which is worth it only to keep an exchange out of a loop.
LINEAR_IN_LOOPS = {"StridedSliceGrad": (4,), "Pad": (0,), "Cast": (0,), "BroadcastTo": (0,)}

# With a first input from the batch, they are worth dividing again after a gather.
COSTLY = _names("""
    MatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv Conv2D Conv3D DepthwiseConv2dNative
""")
LOOKUPS = _names("GatherV2 ResourceGather")  # The same, with their second input.

# They only show values, so one task may have them alone.
OBSERVERS = _names("""
    PrintV2 WriteSummary WriteScalarSummary WriteHistogramSummary WriteImageSummary
    WriteAudioSummary WriteRawProtoSummary FlushSummaryWriter
""")

# The first input of each is the shape of its output.
STATELESS_DRAWS = _names("""
    StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2
    StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 StatelessRandomGammaV2
    StatelessRandomGammaV3 StatelessRandomBinomial StatelessRandomPoisson
""")
STATEFUL_DRAWS = _names("RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal")
OTHER_STATEFUL_DRAWS = _names("""
    RandomShuffle RandomGamma RandomPoissonV2 Multinomial ParameterizedTruncatedNormal
    LogUniformCandidateSampler UniformCandidateSampler FixedUnigramCandidateSampler
""")
DRAWS = STATELESS_DRAWS | STATEFUL_DRAWS | OTHER_STATEFUL_DRAWS
