"""Find the patterns of city-bike use that three cities share, with PARAFAC2.

    python examples/bike_trips.py bike_trips.npz

The file has a matrix of trips for each of Oslo, Bergen and Trondheim: its own stations, by the same
4,112 hours of 2021. The data is from the cities' bike schemes (NLOD), prepared by M. Roald.
"""

import sys

import numpy as np
import pandas as pd

import warpfit as wf

cities = {
    city: pd.DataFrame(trips).rename_axis(index="station", columns="hour")
    for city, trips in np.load(sys.argv[1]).items()
}
# Three slices leave the components much freedom. A mild ridge keeps them from cancelling.
model = wf.parafac2(cities, 4, nonnegative=True, ridge=1e-3, random_state=0)
amounts = model.loadings(0) * model.weights

stations = model.loadings("station").groupby("slice", sort=False)
busiest = stations.agg(lambda loadings: loadings.abs().argmax())
print(model, amounts.round(), "The station with most of each pattern:", busiest, sep="\n\n")
wf.plot.factors(model).savefig("bike-trips.png", dpi=110)
