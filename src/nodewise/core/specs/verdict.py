"""What the proof has found out about a model that runs in transformers' own code."""

from pathlib import Path

from nodewise.core.specs.files import Spec
from nodewise.core.specs.model import ModelSpec
from nodewise.core.storage.files import read_memo

# In the model's cache entry.
FILE = "verdict.json"


class ImagePaths(Spec):
    # The token at which the model puts an image's features.
    placeholder: int
    # Where that is no image's, the model is shown this token, and whether its embedding is too.
    stand_in: int
    embeds_placeholder: bool = True
    # Whether samples may share a prompt that has images.
    shares: bool = False
    # The weights that only images use: those of the vision tower, and those that follow it.
    vision: list[str]
    projector: list[str]
    vision_blocks: list[str]


class Verdict(Spec):
    # The versions of the proof and of transformers. With others, the model is proven again.
    proven_with: tuple[int, str]
    vocab_size: int
    # The module whose first result goes to the head.
    body: str
    # The modules that every pass calls once, in that order. They are sharded one by one.
    blocks: list[str]
    # The weights outside the blocks that a pass over text does not use, such as a vision tower's.
    unused: list[str]
    # Such weights within the blocks: an expert that no token chose, or one that takes no gradient.
    seldom_used: list[str] = []
    # Every weight's shape, and for one that is tied to an earlier one, that one's name.
    shapes: dict[str, tuple[int, ...]] = {}
    tied: dict[str, str] = {}
    # The blocks' linear layers that a pass calls, and those whose weight is [inputs, outputs].
    linears: list[str] = []
    transposed: list[str] = []
    # The longest sequence that it can take, if there is one, and why.
    longest: tuple[int, str] | None = None
    # Whether packed samples equal separate ones. If not, they form a padded batch.
    packs: bool = False
    # transformers' attention, for where ours is not used.
    attention: str = "eager"
    # Whether samples may share their prompt in a pack.
    shares: bool = False
    # The context parallel size must divide this count of heads. Or why there can be no such split.
    context_multiple: int = 0
    context_refusal: str | None = None
    # Whether the logits are `hidden @ head`. If not, the model's own code makes them.
    has_plain_head: bool = False
    # For each attention in turn, its KV heads and their size. None if our decoder cannot run it.
    kv_shapes: list[tuple[int, int]] | None = None
    # Without our decoder: whether transformers' generation is right, and so with padded prompts.
    generates: bool = False
    pads_prompts: bool = False
    # Each slower path that it takes, with the cause and the cost.
    warnings: list[str] = []
    # The verdict for a run whose data has images, or why there can be no such run.
    with_images: "Verdict | None" = None
    image_refusal: str = "it has no vision tower"
    # Only that verdict has these.
    images: ImagePaths | None = None


def read_verdict(entry: Path) -> Verdict | None:
    return read_memo(entry / FILE, Verdict.model_validate, None)


def verdict_of(model: ModelSpec) -> Verdict | None:
    """None on Megatron, and until the model has been converted."""
    return read_verdict(model.entry) if model.on_transformers else None
