"""The kernels to compile ahead: those of the sections that have the GPU to themselves, and so run one at a time."""

from itertools import product

from trunkline_kernels.cuda.attention.variants import attention_variants
from trunkline_kernels.cuda.attention.varlen import GATHER_PAGES
from trunkline_kernels.cuda.jit.compiler import HALVES, Variant
from trunkline_kernels.cuda.matmul import kernels
from trunkline_kernels.cuda.matmul.tiles import CODES, Size
from trunkline_kernels.cuda.matmul.variants import tile_variant
from trunkline_kernels.cuda.products.variants import every_product_variant
from trunkline_kernels.cuda.recurrent.calls import every_recurrent_variant
from trunkline_kernels.cuda.step.calls import STEP_VARIANTS
from trunkline_kernels.cuda.variants import model_variants, soft_cap_variant
from trunkline_loadtest.bench.synthetic.random_models import DTYPE
from trunkline_loadtest.gpu.plan import Sizes


def needed_variants(sizes: Sizes) -> list[Variant]:
    """Attention is the slowest to compile. It comes first, so that its kernels go to different cores."""
    found = [
        *attention_variants(DTYPE, sizes.head_dim, is_invariant=True).all(),
        *attention_variants(DTYPE, sizes.head_dim, quantized_kv=True).all(),
        *model_variants(DTYPE, sizes.head_dim),
        *(tile_variant(kernels.linear, DTYPE, *shape) for shape in product(CODES, Size)),
        *(tile_variant(kernels.grouped_linear, DTYPE, None, size) for size in Size),
        *every_product_variant(),
        *(each for each in every_recurrent_variant() if each.label in ("", str(sizes.recurrent_head_dim))),
        *STEP_VARIANTS,
        GATHER_PAGES,
        soft_cap_variant(DTYPE),
    ]
    return [each for each in dict.fromkeys(found) if each.half in ("", HALVES[DTYPE])]
