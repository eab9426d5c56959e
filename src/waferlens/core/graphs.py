"""Connected components of an undirected graph."""

import numpy as np

from waferlens.core.arrays import Ints


def label_components(node_count: int, links: Ints) -> Ints:
    """Return a component id for each node. `links` is links x 2 node indices."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(node_count, node_count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)
