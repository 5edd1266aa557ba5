"""Computing something for each of some images, with all ranks sharing the work."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import chain
from operator import itemgetter

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from detr_d2.data.build import Batch, InferenceLoader, sweep
from detr_d2.data.dataset_mapper import unaugmented_sample
from detr_d2.data.datasets.loading import Records


def gather_over_images[T](
    cfg: CfgNode,
    records: Records,
    images: np.ndarray,
    title: str,
    compute: Callable[[Batch], Iterable[tuple[int, T]]],
) -> list[T]:
    """`compute` gets unaugmented samples, and gives host values, each after its sample's `index`.

    Every rank gets all the values, in the order of the records.
    """
    load = partial(unaugmented_sample, cfg, with_masks=False)
    with closing(sweep(InferenceLoader(cfg, records, load, images.tolist()), title)) as batches:
        own = [pair for samples in batches for pair in compute(samples)]
    return [value for _, value in sorted(chain(*comm.all_gather(own)), key=itemgetter(0))]
