"""A tiny CLIP with random weights, and pictures that it takes for given captions."""

import numpy as np
import torch

WORDS = ["a", "photo", "of", ".", "cat", "dog", "fox", "owl", "red", "barn"]
SIDE = 8


def write_clip(folder):
    """Write the model, its image processor and a tokenizer of whole words."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: at for at, word in enumerate(["[UNK]", "[START]", *WORDS, "[END]"])}
    end = vocabulary["[END]"]
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[END]", end), ("[START]", 1))
    marks = {"unk_token": "[UNK]", "bos_token": "[START]", "pad_token": "[END]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 24}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(vocabulary), "bos_token_id": 1, "eos_token_id": end}
    config = transformers.CLIPConfig(
        text_config=sizes | tokens | {"max_position_embeddings": 12},
        vision_config=sizes | {"image_size": SIDE, "patch_size": 4},
        projection_dim=16,
    )
    transformers.CLIPModel(config).save_pretrained(folder)
    crop = {"height": SIDE, "width": SIDE}
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=crop)
    processor.save_pretrained(folder)
    return str(folder)


def clip_logits(folder, images, captions):
    """Return transformers' own zero-shot logits for images of bytes."""
    import transformers

    model = transformers.CLIPModel.from_pretrained(folder).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        captions, padding=True, return_tensors="pt"
    )
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    mean, deviation = torch.tensor([processor.image_mean, processor.image_std])
    pixels = ((torch.tensor(images) / 255 - mean) / deviation).permute(0, 3, 1, 2)
    with torch.no_grad():
        return model(tokens["input_ids"], pixels, tokens["attention_mask"]).logits_per_image


def pictures_of(folder, names, each):
    """Return, for each name, the random pictures that the model finds most clearly of it."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (4000, SIDE, SIDE, 3), np.uint8)
    logits = clip_logits(folder, images, [f"a photo of a {name}." for name in names])
    logits = logits - logits.mean(dim=0)
    best, second = logits.topk(2).values.T
    margins = torch.where(logits == best[:, None], (best - second)[:, None], -1.0)
    chosen = margins.topk(each, dim=0).indices.numpy()
    return {name: images[rng.permutation(chosen[:, at])] for at, name in enumerate(names)}
