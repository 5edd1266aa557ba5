"""The table of label formats. To add one, write a module with a `FORMAT` and list it here.

The order decides which format gets a file that two recognise.
"""

from detr_d2.data.datasets.formats import (
    coco,
    csv_boxes,
    cvat,
    darknet,
    hugging_face,
    kitti,
    label_studio,
    labelme,
    png_masks,
    via,
    voc,
    yolo,
)

_MODULES = (labelme, label_studio, via, coco, cvat, voc, yolo, kitti, darknet)
FORMATS = {m.FORMAT.name: m.FORMAT for m in (*_MODULES, hugging_face, csv_boxes, png_masks)}
