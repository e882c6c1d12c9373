import numpy as np
import pytest
from scipy.spatial.distance import cdist

import warpfit as wf
from tests.estimators.test_som import TOPOLOGIES, X, grid_distances
from tests.helpers import distance


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_the_u_matrix_shows_the_mean_distance_to_neighbours(topology):
    model = wf.SOM((3, 4), topology=topology).fit(X)
    near = np.isclose(grid_distances((3, 4), topology), 1)
    expected = (cdist(model.cluster_centers_, model.cluster_centers_) * near).sum(1) / near.sum(1)
    assert distance(wf.plot.u_matrix(model).axes[0].collections[0].get_array(), expected) < 1e-12
    with pytest.raises(TypeError, match="model must be a SOM"):
        wf.plot.u_matrix(X)
