"""Classify, cluster and map land cover from Landsat pixels.

python examples/satellite.py satellite.csv

The data is Statlog (Landsat Satellite), by A. Srinivasan: four bands of 3 x 3 pixels, and `class`.
"""

import sys

import pandas as pd
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import train_test_split

import warpfit as wf

x = pd.read_csv(sys.argv[1])
y = x.pop("class")
known, fresh, labels, answers = train_test_split(x, y, stratify=y, random_state=0)

stream = wf.RBFClassifier()
for first in range(0, len(known), 200):
    stream.partial_fit(known[first : first + 200], labels[first : first + 200], y.unique())
models = {
    "SVM": wf.SVC(C=10).fit(known, labels),
    "SVM with the ukf kernel": wf.SVC(C=10, kernel="ukf").fit(known, labels),
    "RBF network of 150 centres": wf.RBFClassifier(150, random_state=0).fit(known, labels),
    f"RBF network grown to {len(stream.centers_)} centres": stream,
}
accuracies = {name: model.score(fresh, answers) for name, model in models.items()}
for name, accuracy in accuracies.items():
    print(f"{name}: {accuracy:.1%}")

clusters = wf.KMeans(6, n_init=4, random_state=0).fit_predict(x)
print(f"k-means against the classes: adjusted Rand index {adjusted_rand_score(y, clusters):.2f}")

som = wf.SOM((14, 20), topology="hexagonal", final_sigma=0.8, random_state=0).fit(x)
print(f"SOM: quantisation error {som.quantization_error(x):.1f}", end=", ")
print(f"topographic error {som.topographic_error(x):.1%}")
figure = wf.plot.u_matrix(som)
for name, members in x.groupby(y):
    row, column = divmod(som.predict(members.mean().to_frame().T)[0], 20)
    place = column + row % 2 / 2, row * 0.75**0.5
    figure.axes[0].text(*place, name, ha="center", va="center", color="C3", parse_math=False)
figure.savefig("satellite.png")
