#!/usr/bin/env python
"""Train or evaluate a detector. The same program as `detr-d2 train`."""

import sys

from detr_d2.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
