"""Made-up patients with several findings, notes and pictures, and tiny pretrained models."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

FINDINGS = ["dx_common", "dx_medium", "dx_rare"]
ROLES = {"label": "dx_*", "client_column": "site"}
WORDS = ["fever", "cough", "calm", "today", "patient", "seen", "with", "no", "a", "zanzibar"]


def findings(rows=300, seed=0):
    """Finding j follows column xj. The south never records the rare one."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(rows, 4)).round(3)
    marks = inputs[:, :3] + 0.3 * rng.normal(size=(rows, 3)) > [0.0, 0.6, 1.0]
    table = pd.DataFrame(inputs, columns=["x0", "x1", "x2", "x3"])
    table["site"] = rng.choice(["north", "south", "zürich"], rows)
    table[FINDINGS] = marks.astype(float)
    table.loc[table["site"] == "south", "dx_rare"] = np.nan
    return table


def crossed(rows=300, seed=0):
    """The class says whether a high number and a fever go together, which neither tells alone."""
    rng = np.random.default_rng(seed)
    is_high, has_fever = rng.random((2, rows)) < 0.5
    filler = [" ".join(rng.choice(WORDS[3:], 3)) for _ in range(rows)]
    return pd.DataFrame(
        {
            "site": rng.choice(["north", "south", "zürich"], rows),
            "marker": (4 * is_high + rng.normal(size=rows) / 2).round(2),
            "note": np.char.add(np.where(has_fever, "fever ", "calm "), filler),
            "diagnosis": np.where(is_high == has_fever, "ill", "well"),
        }
    )


def with_pictures(table, folder="pictures"):
    """Put a picture in each note's place: stripes across for a fever, and down otherwise."""
    rng = np.random.default_rng(0)
    Path(folder).mkdir(exist_ok=True)
    paths = [f"{Path(folder).resolve()}/{row}.png" for row in range(len(table))]
    for path, note in zip(paths, table["note"], strict=True):
        stripes = np.tile(128 + 70 * np.sin(np.arange(12) * 1.5 + 6 * rng.random()), (12, 1))
        pixels = (stripes.T if "fever" in note else stripes) + rng.normal(0, 15, (12, 12))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return table.drop(columns="note").assign(scan=paths)


def write_backbone(folder, seed=0):
    """Write a vision transformer with random weights in the Hugging Face layout, and return it."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    torch.manual_seed(seed)
    config = transformers.ViTConfig(
        image_size=16, patch_size=8, num_hidden_layers=1, initializer_range=0.2, **sizes
    )
    model = transformers.ViTModel(config, add_pooling_layer=False).eval()
    model.save_pretrained(folder)
    colours = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    processor = {"image_processor_type": "ViTImageProcessor", "size": 16, **colours}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def write_encoder(folder, positions=12):
    """Write a BERT with random weights and a vocabulary of whole words."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: at for at, word in enumerate(["[UNK]", "[CLS]", "[SEP]", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    marks = {"unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": positions}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)
