"""Predict whether a horse's lesion is surgical, from a table with many missing values.

python examples/horse_colic.py horse_colic.csv

The data is by M. McLeish and M. Cecile, University of Guelph. Its last column is `class`.
"""

import sys

import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

import warpfit as wf

table = pd.read_csv(sys.argv[1])
known_afterwards = ["outcome", "lesion_1", "lesion_2", "lesion_3", "cp_data"]
x, y = table.drop(columns=["class", *known_afterwards]), table["class"]
print(f"{x.isna().to_numpy().mean():.0%} of the values are missing")

models = {
    "selective inputs": wf.MBPClassifier(random_state=0),
    "mean imputation": make_pipeline(SimpleImputer(), wf.MBPClassifier(random_state=0)),
}
folds, accuracies = StratifiedKFold(10, shuffle=True, random_state=0), {}
for name, model in models.items():
    accuracies[name] = cross_val_score(model, x, y, cv=folds).mean()
    print(f"{name}: {accuracies[name]:.1%}")

search = wf.MBPSearch(32, random_state=0).fit(x, y)
print(search.results_.nlargest(5, "f_score"))
