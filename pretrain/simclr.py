#!/usr/bin/env python
"""Pretrain a backbone with SimCLR. The same program as `detr-d2 pretrain`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a clone runs without installing

from detr_d2.cli.main import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
