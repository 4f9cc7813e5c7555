"""The description of a built-in network, from which both the Flax and PyTorch forms are made."""

import dataclasses
import itertools

RESNETS = ("preact_resnet", "wide_resnet", "resnet")
NAMES = (*RESNETS, "cvt")
ACTIVATIONS = ("relu", "softplus", "silu", "elu", "gelu")
CVT_HEADS = 4
MOST_PARAMETERS = 10**9
_WIDE_STEM = 16


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The `model.*` fields of a config, which document them, and the number of classes.

    Attributes:
        shortcut_size: The side of a shortcut's kernel. Only imported checkpoints change it.
        standardize: Whether each image is first given a mean of 0 and a variance of 1. Likewise.
    """

    name: str = "preact_resnet"
    num_classes: int = 10
    width: int = 64
    blocks: tuple[int, ...] = (2, 2, 2, 2)
    first_stride: int = 1
    unstrided_stage: int | None = 2
    activation: str = "relu"
    softplus_alpha: float = 2.0
    shortcut: str = "activated"
    last_norm: bool = True
    bottleneck: bool = False
    stem_size: int = 3
    stem_pool: int = 0
    padding: str = "symmetric"
    head: str = "pooled"
    shortcut_size: int = 1
    standardize: bool = False

    @property
    def stem_width(self) -> int:
        return _WIDE_STEM if self.name == "wide_resnet" else self.width

    def stages(self) -> list[list[tuple[int, int]]]:
        """The width and stride of each block of each stage of a residual network.

        A strided first convolution takes the place of one later halving, so that the last
        feature map keeps its size (the paper's footnote 1).
        """
        stages = []
        for stage, count in enumerate(self.blocks, start=1):
            halves = stage > 1 and not (self.first_stride > 1 and stage == self.unstrided_stage)
            width = self.width * 2 ** (stage - 1)
            stages.append([(width, 2 if halves and block == 0 else 1) for block in range(count)])
        return stages

    def least_parameters(self) -> int:
        """The weights of the blocks and the head, counted without building anything."""
        if self.name == "cvt":
            return self.width * (8 * self.width * self.blocks[0] + self.num_classes)
        widths = [self.stem_width, *(width for stage in self.stages() for width, _ in stage)]
        kernels = sum(9 * (inputs + width) * width for inputs, width in itertools.pairwise(widths))
        kernels = kernels * 8 // 9 if self.bottleneck else kernels
        return kernels + widths[-1] * self.num_classes
