"""All that `direct` can ask a site to disclose. Site files store these names."""

from fedtail.sums.statistic import Item

REPEAT_SIGNS = Item("repeat_signs", "for each class, summed bits of its samples' hashes")
HISTOGRAMS = Item(
    "histograms", "fine histograms of its numbers, which can show single values", optional=True
)
SPREAD = Item("spread", "the sums of its columns and of their squares")
PATCH_MOMENTS = Item("patch_moments", "one second-moment matrix of its images' patches")
CLUSTER_SUMS = Item("cluster_sums", "a weighted sum of the patches nearest to each filter")
RESPONSE_POWERS = Item("response_powers", "its signals' summed squared responses to random kernels")
FOLD_COUNTS = Item("fold_counts", "its class counts, by fold if there are groups", counts_rows=True)
CLASS_SUMS = Item(
    "class_sums", "each class's summed features, which for a lone sample are that sample's"
)
MOMENTS = Item("moments", "second-moment matrices of its features, which can reveal a few samples")
PENALTY_LOSSES = Item("penalty_losses", "its summed held-out loss for each penalty and temperature")
GRADIENT_PRODUCTS = Item("gradient_products", "one second-moment matrix of the scores' gradients")
SPLIT_COUNTS = Item(
    "split_counts", "its class counts in the trees' leaves, which can be 1", optional=True
)
GRADIENT_SUMS = Item(
    "gradient_sums",
    "its rows and their summed errors in each node of the trees, which can hold one row",
    optional=True,
)
PATIENT_COUNTS = Item(
    "patient_counts", "its rows in each bin and leaf, by a hash of the group", optional=True
)
BLEND_LOSSES = Item("blend_losses", "its summed held-out loss for each blend of heads")
LABEL_SUMS = Item("label_sums", "the summed features of each label's cases and of its other rows")
SCORE_MOMENTS = Item("score_moments", "summed products of each label's held-out scores")
RISK_SUMS = Item(
    "risk_sums", "its held-out risks and their products, summed by class", optional=True
)
