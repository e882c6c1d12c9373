"""Plain and semi-supervised NMF as features for the ORL faces (Olivetti Research Laboratory).

python examples/face_recognition.py orl_faces.npz [SPLITS]    # x (faces, height, width) and y
"""

import sys

import numpy as np
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import warpfit as wf

file, splits = np.load(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 10
x, y = file["x"].reshape(len(file["y"]), -1), file["y"]
people = len(np.unique(y))

# Half of each person's photographs train, and the other half take the nearest one's name.
halves = StratifiedShuffleSplit(splits, test_size=0.5, random_state=0)
options = {"tol": 1e-3, "max_iter": 1000}
features = {
    "pixels": "passthrough",
    "NMF, 1 a person": wf.NMF(people, **options),
    "NMF, 3 a person": wf.NMF(3 * people, **options),
    "semi-supervised, 1 a person": wf.SemiSupervisedNMF(1, **options),
    "semi-supervised, 3 a person": wf.SemiSupervisedNMF(3, **options),
}
scores = {}
for name, step in features.items():
    pipeline = make_pipeline(step, KNeighborsClassifier(1, metric="cosine"))
    scores[name] = cross_val_score(pipeline, x, y, cv=halves, error_score="raise")
    print(f"{name:<29}{scores[name].mean():.1%} ± {scores[name].std():.1%}")
