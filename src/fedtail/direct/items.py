"""All that `direct` can ask a site to disclose, and what it does without the optional items.

`direct` discloses more than `fedavg` does. One site's sums can reveal its rows: a second-moment
matrix of fewer rows than features does, and so does a count of one deep in a tree. If one site
withholds an optional item, no site sends it, and the run says so.

| Withheld | Consequence |
|---|---|
| `histograms` | Numbers are taken to be normally distributed |
| `split_counts` or `gradient_sums` | There are no trees |
| `patient_counts` | Data with repeated patients gets no histograms and no trees |
| `fold_sums` | There is no centroid head |
| `risk_sums` | The heads get fixed shares, and risks come from Bayes' rule alone |
"""

from fedtail.sums.statistic import Item

# Site files store these items' names.
REPEAT_SIGNS = Item(
    "repeat_signs",
    "for each class, sums of random signs, from which repeated rows are counted",
    "512 numbers for each class",
)
HISTOGRAMS = Item(
    "histograms",
    "fine histograms of its numbers, which can show single values",
    "four histograms of at most 513 bins for each column of numbers",
    optional=True,
)
SPREAD = Item(
    "spread",
    "the sums of its columns and of their squares",
    "three numbers for each column, at most five times",
)
PATCH_MOMENTS = Item(
    "patch_moments",
    "one second-moment matrix of its images' patches",
    "a number for each pair of values in a patch of at most 5 by 5 pixels",
)
CLUSTER_SUMS = Item(
    "cluster_sums",
    "a weighted sum of the patches nearest to each filter",
    "one patch for each filter, five times",
)
LAYER_MOMENTS = Item(
    "layer_moments",
    "second-moment matrices of the filters' responses to its colour images",
    "four matrices, of which the largest by default has about 2,100 rows",
    optional=True,
)
LAYER_CLUSTER_SUMS = Item(
    "layer_cluster_sums",
    "a weighted sum of its colour images' responses nearest to each filter of a second layer",
    "at most 128 numbers for each filter, five times",
    optional=True,
)
RESPONSE_POWERS = Item(
    "response_powers",
    "its signals' summed squared responses to random kernels",
    "a number for each kernel",
)
FOLD_COUNTS = Item(
    "fold_counts",
    "its class counts, by fold if patients have several rows",
    "a count for each class and each of at most five folds, for each linear head",
    counts_rows=True,
)
CLASS_SUMS = Item(
    "class_sums",
    "each class's summed features, which for a lone sample are that sample's",
    "a number for each class and feature, by fold if patients have several rows",
)
FOLD_SUMS = Item(
    "fold_sums",
    "each class's summed columns in five random parts of its rows, which can hold one row",
    "five numbers for each class and column",
    optional=True,
)
MOMENTS = Item(
    "moments",
    "second-moment matrices of its features, which can reveal a few samples",
    "a number for each pair of a head's features, by fold if patients have several rows",
)
PENALTY_LOSSES = Item(
    "penalty_losses",
    "its total prediction error under each setting of a linear model",
    "at most 935 numbers for each linear head",
)
GRADIENT_PRODUCTS = Item(
    "gradient_products",
    "one second-moment matrix of the scores' gradients",
    "a number for each pair of about 512 columns at most",
)
SPLIT_COUNTS = Item(
    "split_counts",
    "its class counts in the trees' leaves, which can be 1",
    "a count for each class and leaf, in at most 220 trees",
    optional=True,
)
GRADIENT_SUMS = Item(
    "gradient_sums",
    "its rows and their summed errors at the trees' cuts and leaves, which can hold one row",
    "at most 260 numbers for each node and three for each class and leaf, in at most 220 trees",
    optional=True,
)
PATIENT_COUNTS = Item(
    "patient_counts",
    "its rows in each bin and leaf, by a hash of the group",
    "16 counts for each bin of a column and each leaf",
    optional=True,
)
BLEND_LOSSES = Item(
    "blend_losses",
    "its total prediction error under each way to combine the linear models",
    "at most 2,520 numbers",
)
LABEL_SUMS = Item(
    "label_sums",
    "the summed features of each label's cases and of its other rows",
    "two numbers for each label and feature, by fold if patients have several rows",
)
SCORE_MOMENTS = Item(
    "score_moments",
    "summed products of each label's held-out scores",
    "a few hundred numbers for each label and head",
)
RISK_SUMS = Item(
    "risk_sums",
    "its held-out risks and their products, summed by class",
    "about one number for each pair of classes, at most eight times",
    optional=True,
)
