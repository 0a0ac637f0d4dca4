"""Every case by its kind, and what each strategy refuses. docs/compatibility.md is checked against this."""

from typing import NamedTuple

from tests.support import cases_breadth_autograd as autograd
from tests.support import cases_breadth_callbacks as callbacks
from tests.support import cases_breadth_hugging_face as hugging_face
from tests.support import cases_breadth_layers as layers
from tests.support import cases_optimizers, cases_writes, scenarios

SCENARIOS = [*scenarios.SCENARIOS, *cases_writes.CASES, *cases_optimizers.CASES]
BREADTH = [*layers.CASES, *autograd.CASES, *callbacks.CASES, *hugging_face.CASES]


class Refusal(NamedTuple):
    cause: str
    """A pattern that the error must match."""
    way_out: str
    """The strategy that the error must name after that."""


class Kind(NamedTuple):
    title: str
    names: str
    refused: dict = {}  # noqa: RUF012
    """By strategy."""


def by_fsdp2(cause, way_out="ldp_zero3"):
    return {"fsdp2": Refusal(cause, way_out)}


KINDS = [
    Kind(
        "Ranks use different parameters, in any order, or none",
        "NeverUsedParameter ExpertsByRankAndStep ExpertsInsideBlocksWithSideLosses "
        "LayersInAnotherOrderOnEachRank OneRankReachesNoParameter",
    ),
    Kind(
        "Freezing and thawing in mid-run, `add_param_group`",
        "UnfrozenWithANewGroup FrozenAndThawed FrozenInsideTheStep Finetuning",
    ),
    Kind(
        "Layers, tensors and optimizers made before or after set-up",
        "LayerAddedInMidRun TensorOutsideTheModule OptimizerReplacedInMidRun ParameterOutsideTheOptimizer "
        "ReferencesFromTheConstructor",
    ),
    Kind("Tied weights, and parameters that share memory", "TiedWeights ParametersThatShareMemory"),
    Kind(
        "0-dimensional, empty, complex and `channels_last` parameters; scripted layers",
        "TinyAndOddParameters ChannelsLast ScriptedLayer",
    ),
    Kind(
        "A weight used outside its block, or by a custom autograd function",
        "WeightReadOutsideItsBlock CustomAutogradFunction ForwardKeepsAViewOfItsWeight "
        "SliceOfAWeightKeptOnItsBlock",
    ),
    Kind(
        "A block that returns a dataclass or a view, or leaves a loss on `self`",
        "BlockReturnsADataclassAndLeavesALossOnItself BlockOutputChangedInPlace",
    ),
    Kind("A forward that writes its weights; `max_norm`", "ForwardWritesItsWeights EmbeddingsWithMaxNorm"),
    Kind(
        "Activation checkpointing of either kind; saved-tensor hooks",
        "BlockTwiceUnderReentrantCheckpointing SavedTensorHooksAndCheckpointing",
    ),
    Kind(
        "`torch.autograd.grad`, gradient penalties, `backward(inputs=...)`",
        "GradientPenalty GradientOfTheInput GradientsAssignedByHand RetainedGraphAndChosenInputs",
    ),
    Kind(
        "`backward(create_graph=True)`",
        "BackwardThatCreatesAGraph",
        by_fsdp2("create_graph", "ldp_ddp"),
    ),
    Kind(
        "`torch.func` transforms of inputs, and forward-mode AD", "FunctionTransforms TransformInsideABlock"
    ),
    Kind(
        "`torch.func` transforms of the parameters themselves",
        "MetaLearning PerSampleGradients",
        by_fsdp2("torch.func"),
    ),
    Kind("Lazy modules", "LazyLayers LazyLayerOnOneRank", by_fsdp2("lazy module", "ldp_ddp")),
    Kind("Sparse embeddings", "SparseEmbeddingsWithAdagrad"),
    Kind(
        "`SparseAdam` on a weight outside a sparse embedding",
        "SparseAdamBesideOthers",
        by_fsdp2("SparseAdam"),
    ),
    Kind("Generation whose length differs by rank", "GenerationOfDifferentLengths"),
    Kind(
        "Manual optimization: plain `backward()`, several a step, other numbers on other ranks",
        "SeveralBackwardsAStep PlainBackwardAndRawOptimizer RanksRunDifferentNumbersOfBackwards "
        "StepWithoutASynchronisedBackward ModuleZeroedAfterItsForward",
    ),
    Kind(
        "A rank skips `loss.backward()`, and then all call `clip_grad_norm_`",
        "OneRankSkipsBackwardAndAllClipByHand",
        by_fsdp2("Only some ranks are changing a gradient", "ldp_ddp"),
    ),
    Kind(
        "Several optimizers, as in a GAN", "Adversarial AdversarialWithoutToggling ParametersInTwoOptimizers"
    ),
    Kind(
        "Muon, Adafactor, and hand-written optimizers that treat each tensor alone",
        "MuonForMatrices FactoredOptimizer HandWrittenOptimizer",
    ),
    Kind(
        "Optimizers that step unsharded: L-BFGS, Prodigy, D-Adaptation, schedule-free, look-ahead, wrappers",
        "LineSearch NormOverAllTensors StateOutsideState LookAhead WrapperOfTwo DAdaptation ScheduleFree",
    ),
    Kind("An optimizer that takes its closure by keyword, or not first", "ClosureByKeyword ClosureSecond"),
    Kind("Element-wise changes and assignments in `optimizer.state`", "StateReplacedAndScaled"),
    Kind(
        "Other changes in `optimizer.state`, such as pruning by a quantile",
        "StatePrunedByMagnitude",
        dict.fromkeys((1, 2, 3), Refusal("pieces of `optimizer.state`", "ldp_ddp")),
    ),
    Kind(
        "`torch.distributed` collectives on weights, gradients and buffers",
        "RankZeroLoadsAndBroadcasts GradientsAllReducedAgain ExpertLoadSummedAfterTheStep",
    ),
    Kind(
        "Attributes of parameters, subclasses of `Parameter`, `_ddp_params_and_buffers_to_ignore`",
        "AttributeReadInForward ParameterSubclass ParameterKeptPerRank",
    ),
    Kind(
        "An exception in backward that all ranks catch", "OutOfMemoryInBackward OutOfMemoryInManualBackward"
    ),
    Kind(
        "Gradients read or changed in hooks, also read on one rank",
        "GradientsReadInHooks GradientsReadOnOneRank GradientsChangedInHooks TensorHooks NormsReadAsNumbers "
        "GradientReadInsideABlock",
    ),
    Kind(
        "Weights read, copied, changed or loaded between steps",
        "WeightsChangedBetweenSteps WeightsChangedThroughViews WholeWeightsLoadedInMidRun OptimizerStepHooks "
        "WeightsReadBetweenSteps OneRankReadsWeightsAndThenAllChangeThem ViewsOfWeightsKeptFromTheStart "
        "RowsResetInALateStep OneLayerSavedInMidRun WeightAssignedToAnotherTensor",
    ),
    Kind(
        "`WeightAveraging`, EMA and SWA",
        "MovingAverage AveragingWithBuffers StochasticAveragingWithBatchNorm AveragingWithAFrozenStem",
    ),
    Kind("Recurrent, attention, normalisation and other `torch.nn` layers", "RecurrentAndAttentionLayers"),
    Kind("The other optimizers, schedulers and autograd features that are tested", ""),
    Kind("Pruning, fine-tuning, `lr_find` and Lightning's other callbacks", ""),
    Kind("Hugging Face models, with generation and LoRA", ""),
]
# The kind of a case that is not named above.
_BY_MODULE = dict(zip((layers, autograd, callbacks, hugging_face), KINDS[-4:], strict=True))


def kind_of(case):
    named = [kind for kind in KINDS if case.__name__ in kind.names.split()]
    (kind,) = named or [kind for module, kind in _BY_MODULE.items() if case in module.CASES]
    return kind


def cases_of(kind):
    return [case for case in (*SCENARIOS, *BREADTH) if kind_of(case) is kind]
