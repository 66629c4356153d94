"""The AUC of a flat list of errors, which reports compute per sample instead."""

import numpy as np

from cavia_jax.evaluation.poses import THRESHOLDS, compute_auc_terms


def compute_auc(errors):
    """Returns the AUC of `errors` in percent, by threshold. NaN errors are ignored."""
    return {
        f"{limit:g}": float(np.nanmean(compute_auc_terms(errors, limit))) for limit in THRESHOLDS
    }
