"""Small data that suits any built-in part: a table, with what some parts need beside or instead."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from image_text_model import write_clip
from support import blobs


@cache
def teacher():
    """The folder of a tiny CLIP, which lasts as long as the tests' cache."""
    return write_clip(Path(os.environ["FEDTAIL_CACHE"], "teacher"))


def blobs_for(method, sites, spread=3.0):
    """The options of `blobs`, with samples for a server that trains, or as images for a teacher."""
    options = blobs(sites, spread=spread)
    if "clip2fl" in str(method):
        table = pd.read_csv(options["data"])
        images = (100 + 20 * table.filter(like="x")).to_numpy(np.uint8).reshape(-1, 2, 1, 3)
        options = {"data": (images, table["y"], table["site"]), "model": "mlp"}
        options["clip2fl.teacher"] = teacher()
    if "fedic" in str(method) or "server-fine-tune" in str(method):
        if "clip2fl" in str(method):
            return options | {"data.server_per_class": 2}
        own = {"server": {name: 10 for counts in sites.values() for name in counts}}
        options["server_data"] = blobs(own, "server.csv", spread=spread)["data"]
    return options
