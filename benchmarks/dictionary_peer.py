"""Faiss's k-means, with the sample size and rounds of `cluster_dictionary`. See peers.py."""

import json
import sys

import faiss
import numpy as np
from timing import measure

features, entries = np.load(sys.argv[1]), int(sys.argv[2])


def centres() -> np.ndarray:
    limits = {"min_points_per_centroid": 1, "max_points_per_centroid": 100}
    means = faiss.Kmeans(features.shape[1], entries, niter=20, **limits)
    means.train(features)
    return means.centroids


seconds, mebibytes, found = measure(centres)
print(json.dumps([seconds, mebibytes, found.tolist()]))
