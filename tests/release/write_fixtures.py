"""How commit 7a1de83 wrote the runs in `format-1-runs`, which must never be written again.

It takes a folder to write to, and needs that commit's `src` and `tests` on PYTHONPATH.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import made_up
import numpy as np
import transformers
from sites import DirectLink, serve
from support import command

import fedtail


def interrupt_at(number):
    def callback(row):
        if row["round"] == number:
            raise KeyboardInterrupt

    return callback


def write_simulated():
    fedtail.run(data=made_up.table(), **made_up.PERSONAL, out="personal")
    fedtail.run(data=made_up.images(), **made_up.IMAGES, out="images")

    config = transformers.ViTConfig(
        image_size=8,
        patch_size=4,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        initializer_range=0.2,
    )
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained("backbone")
    fedtail.run(data=made_up.images(), **made_up.FROZEN, out="frozen")


def write_interrupted():
    """The default method, rounds and folder name, stopped part of the way and then in one go."""
    made_up.table().to_csv("table.csv", index=False)
    try:
        fedtail.run(**made_up.DEFAULT, callback=interrupt_at(60))
    except KeyboardInterrupt:
        fedtail.run(**made_up.DEFAULT, out="whole")
    shutil.copy("whole/model.safetensors", "interrupted-whole.safetensors")
    shutil.rmtree("whole")


def write_deployed():
    """One run that ended, and one whose sites trained round 3 and whose replies were lost."""
    assert command(*made_up.DEPLOY_INIT)[0] == 0
    made_up.write_site_tables("d/sites")
    files = sorted(Path("d/sites").glob("*.toml"))
    serve(DirectLink(files), "deployed", sites=made_up.SITES, timeout=60)

    def lose_round_three(request, work):
        reply = work()
        return reply if request["round"] < 3 else "lost"

    link = DirectLink(files)
    link.faults = dict.fromkeys(made_up.SITES, lose_round_three)
    try:
        serve(link, "deployed-interrupted", sites=made_up.SITES, timeout=60)
    except fedtail.FedtailError as error:
        print(error)


def write_probabilities():
    table, (images, _) = made_up.table()[:6], made_up.images()
    found = {
        "personal": fedtail.load("personal", client="south").predict_proba(table),
        "images": fedtail.load("images").predict_proba(images[:6]),
        "frozen": fedtail.load("frozen").predict_proba(images[:6]),
        "deployed": fedtail.load("deployed").predict_proba(table),
    }
    plain = {name: np.float64(rows).round(7).tolist() for name, rows in found.items()}
    Path("probabilities.json").write_text(json.dumps(plain) + "\n")


def remove_what_is_rebuilt():
    for pattern in ("report.html", "model_card.md", ".lock", "table.csv", "d/sites/*.csv"):
        for path in Path().rglob(pattern):
            if path.parent.name not in made_up.SITES:
                path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_simulated()
    write_interrupted()
    write_deployed()
    write_probabilities()
    remove_what_is_rebuilt()
